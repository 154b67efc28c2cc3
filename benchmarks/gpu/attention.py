"""Attention beside cuDNN and PyTorch: TFLOP/s forward and backward, and GB/s for decoding."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.gpu.timing import print_header, print_row, seconds_per_call

# [batch, tokens, heads, head size]
SHAPES = ((4, 4096, 16, 128), (1, 16384, 16, 128))
TINY_SHAPE = (1, 64, 1, 64)
# Caches, each read by 4 query heads for every head of its own. Each is many times the L2 cache.
CACHES = ((64, 4096, 8, 128), (8, 32768, 8, 128), (1, 131072, 8, 128))
GROUP = 4
# Of the largest magnitude. bfloat16 keeps 8 bits, and the probabilities are rounded to it too.
_TOLERANCE = 3e-2
CONTENDERS = ("jaxops", "cuDNN", "PyTorch")


def draw(*shapes: Sequence[int]) -> list[Array]:
    keys = jax.random.split(jax.random.key(0), len(shapes))
    return [jax.random.normal(k, s, jnp.bfloat16) for k, s in zip(keys, shapes, strict=True)]


def forward_flops(shape: Sequence[int], causal: bool) -> float:
    """Counts the two products. By custom a causal mask halves them, and backward is 2.5 times."""
    batch, tokens, heads, size = shape
    return 4 * batch * heads * tokens**2 * size / (2 if causal else 1)


def check(name: str, actual: Sequence[Array], expected: Sequence[Array]) -> None:
    for a, b in zip(actual, expected, strict=True):
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        error = float(jnp.abs(a - b).max() / jnp.abs(b).max())
        if not error <= _TOLERANCE:
            raise AssertionError(f"{name}: the kernels are off by {error:.3g} of the largest value")


def _results(attend: Callable[..., Array], arrays: Sequence[Array]) -> list[Array]:
    """Returns the output and, given its cotangent as a fourth array, the three gradients."""
    if len(arrays) == 3:
        return [jax.jit(attend)(*arrays)]
    out, pull = jax.vjp(jax.jit(attend), *arrays[:3])
    return [out, *pull(arrays[3])]


def _check_against_xla(name: str, arrays: Sequence[Array], **options: Any) -> None:
    attend = functools.partial(jaxops.dot_product_attention, **options)
    actual = _results(functools.partial(attend, implementation="pallas"), arrays)
    wide = [x.astype(jnp.float32) for x in arrays]
    check(name, actual, _results(functools.partial(attend, implementation="xla"), wide))


def _time_jax(attend: Callable[..., Array], arrays: Sequence[Array], tiny: bool) -> list[float]:
    attend, operands = jax.jit(attend), arrays[:3]
    times = [seconds_per_call(lambda: attend(*operands), tiny)]
    if len(arrays) > 3:
        _, pull = jax.vjp(attend, *operands)
        backward = jax.jit(lambda pull, d_out: pull(d_out))
        times.append(seconds_per_call(lambda: backward(pull, arrays[3]), tiny))
    return times


def _time_torch(arrays: Sequence[Array], causal: bool, tiny: bool) -> list[float]:
    import torch  # type: ignore[import-not-found, unused-ignore]

    tensors = [torch.from_dlpack(x).transpose(1, 2) for x in jax.block_until_ready(arrays)]
    operands = [x.requires_grad_(len(arrays) > 3) for x in tensors[:3]]
    attend = functools.partial(
        torch.nn.functional.scaled_dot_product_attention,
        *operands,
        is_causal=causal,
        enable_gqa=arrays[0].shape[2] != arrays[1].shape[2],
    )
    calls = [attend]
    if len(arrays) > 3:
        grad = torch.autograd.grad
        calls.append(functools.partial(grad, attend(), operands, tensors[3], retain_graph=True))
    return [seconds_per_call(f, tiny, lambda _: tiny or torch.cuda.synchronize()) for f in calls]


def _time_all(
    arrays: Sequence[Array], causal: bool, tiny: bool, missing: dict[str, str]
) -> list[list[float] | None]:
    """Returns each contender's seconds for each pass. `missing` gathers why one has none."""
    ours = functools.partial(jaxops.dot_product_attention, implementation="pallas")
    # On the CPU, jax.nn's own formula stands in, so that the same lines run.
    stock: Literal["xla", "cudnn"] = "xla" if tiny else "cudnn"
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation=stock)
    peers: dict[str, Callable[[], list[float]]] = {
        "cuDNN": lambda: _time_jax(functools.partial(cudnn, is_causal=causal), arrays, tiny),
        "PyTorch": lambda: _time_torch(arrays, causal, tiny),
    }
    times: list[list[float] | None] = [
        _time_jax(functools.partial(ours, is_causal=causal), arrays, tiny)
    ]
    for name, timer in peers.items():
        try:
            times.append(timer())
        except Exception as error:  # A peer that is absent or declines must not end the run.
            times.append(None)
            missing[name] = f"{type(error).__name__}: {str(error)[:200]}"
    return times


def _rates(work: float, times: Sequence[list[float] | None], which: int) -> list[str]:
    return ["n/a" if seconds is None else f"{work / seconds[which]:.0f}" for seconds in times]


def run(tiny: bool) -> None:
    """Checks each case against XLA in float32, then times it."""
    missing: dict[str, str] = {}
    print_header("Attention, bfloat16, TFLOP/s", ["case", *CONTENDERS])
    for shape in [TINY_SHAPE] if tiny else SHAPES:
        arrays = draw(*[shape] * 4)
        for causal in [True] if tiny else [False, True]:
            name = f"{list(shape)} {'causal' if causal else 'full'}"
            _check_against_xla(name, arrays, is_causal=causal)
            times = _time_all(arrays, causal, tiny, missing)
            teraflops = forward_flops(shape, causal) / 1e12
            print_row([f"{name}, forward", *_rates(teraflops, times, 0)])
            print_row([f"{name}, backward", *_rates(2.5 * teraflops, times, 1)])

    print_header("Decoding one token, bfloat16, GB/s of cache read", ["cache", *CONTENDERS])
    for shape in [TINY_SHAPE] if tiny else CACHES:
        batch, _, heads, size = shape
        arrays = draw((batch, 1, GROUP * heads, size), shape, shape)
        _check_against_xla(f"decoding {list(shape)}", arrays)
        times = _time_all(arrays, False, tiny, missing)
        print_row([str(list(shape)), *_rates(2 * arrays[1].nbytes / 1e9, times, 0)])
    for name, reason in missing.items():
        print(f"\n{name} is n/a: {reason}")
