"""Times each attention kernel alone with other tile sizes, to show if the usual ones are best."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.gpu.attention import CACHES, GROUP, SHAPES, TINY_SHAPE, check, draw, forward_flops
from benchmarks.gpu.timing import print_header, print_row, seconds_per_call
from jaxops.core.device import Gpu, target_gpu
from pallas_kernels.attention import dot_product as attention
from pallas_kernels.attention.tiles import Pass, Tiles, choose_tiles, fits, uses_wgmma
from pallas_kernels.gpus import Capability

_WGMMA = {
    "forward": [Tiles(64, 128, 3, 2), Tiles(64, 64, 4, 2), Tiles(64, 64, 2, 1)],
    "dq": [Tiles(64, 64, 2, 2), Tiles(64, 64, 4, 2)],
    "dkv": [Tiles(64, 64, 3, 2), Tiles(64, 64, 4, 2)],
}
_MMA = {
    "forward": [Tiles(64, 64, 1), Tiles(64, 64, 2), Tiles(128, 32, 1), Tiles(128, 32, 2)],
    "dq": [Tiles(64, 64, 1), Tiles(64, 32, 1)],
    "dkv": [Tiles(64, 32, 1), Tiles(64, 32, 3)],
    "decode": [Tiles(64, 64, 1), Tiles(64, 64, 3), Tiles(64, 128, 1)],
}
# Each backward kernel, by the operands whose gradients it computes.
_WANTED = {"dq": frozenset({"query"}), "dkv": frozenset({"key", "value"})}
KINDS: tuple[Pass, ...] = ("forward", "dq", "dkv", "decode")


def candidates(kind: Pass, capability: Capability, size: int) -> list[Tiles]:
    """Returns the usual tiles, then the others that fit."""
    wgmma = uses_wgmma(kind, capability)
    others = (_WGMMA if wgmma else _MMA)[kind]
    every = dict.fromkeys([choose_tiles(kind, capability, size, size, False, wgmma), *others])
    return [tiles for tiles in every if fits(tiles, kind, capability, size, size)]


def one_kernel(kind: Pass, gpu: Gpu, tiles: Tiles | None, *arrays: Array) -> list[Array]:
    """Runs full attention on query, key and value; backward also takes out, lse and d_out."""
    query, key, value, *rest = arrays
    start = jnp.zeros((1, query.shape[1]), jnp.int32)
    call = attention.Call(
        query,
        key,
        value,
        key_start=start,
        key_end=start + key.shape[1],
        scale=query.shape[-1] ** -0.5,
        heads_first=False,
        unrounded=False,
        padded=False,
        band=(-query.shape[1], key.shape[1]),
        tiles=tiles,
        **gpu._asdict(),
    )
    if kind not in _WANTED:
        return list(attention.forward(call))
    *outputs, d_out = rest
    return list(
        attention.backward(call._replace(wanted=_WANTED[kind]), outputs, (d_out, None)).values()
    )


def run(tiny: bool) -> None:
    """Checks each candidate against the usual tiles, then times it."""
    gpu = target_gpu()
    assert not isinstance(gpu, str), gpu

    def compiled(kind: Pass, tiles: Tiles | None) -> Callable[..., list[Array]]:
        return jax.jit(functools.partial(one_kernel, kind, gpu, tiles))

    shape, cache = (TINY_SHAPE, TINY_SHAPE) if tiny else (SHAPES[0], CACHES[1])
    *operands, d_out = draw(*[shape] * 4)
    backward = [*operands, *compiled("forward", None)(*operands), d_out]
    decoding = draw((cache[0], 1, GROUP * cache[2], cache[3]), cache, cache)
    # A kernel's own products: 2 forward, 3 for dq and 4 for dk and dv.
    per_product = forward_flops(shape, causal=False) / 2e12
    cases: dict[Pass, tuple[Sequence[Array], float, str]] = {
        "forward": (operands, 2 * per_product, "TFLOP/s"),
        "dq": (backward, 3 * per_product, "TFLOP/s"),
        "dkv": (backward, 4 * per_product, "TFLOP/s"),
        "decode": (decoding, 2 * decoding[1].nbytes / 1e9, "GB/s"),
    }
    title = f"Tile sizes, the usual ones first: {list(shape)}, and a cache of {list(cache)}"
    print_header(title, ["kernel", *Tiles._fields, "rate"])
    for kind in KINDS:
        arrays, work, unit = cases[kind]
        usual = None
        for tiles in candidates(kind, gpu.capability, shape[-1])[: 1 if tiny else None]:
            call = functools.partial(compiled(kind, tiles), *arrays)
            results = call()
            check(f"{kind} with {tiles}", results, usual := usual or results)
            print_row([kind, *map(str, tiles), f"{work / seconds_per_call(call, tiny):.0f} {unit}"])
