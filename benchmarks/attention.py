"""Attention beside `jax.nn.dot_product_attention`, PyTorch and ONNX Runtime."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import heads_first, onnx_runtime
from benchmarks.harness import OURS, Case, measure

Shape = tuple[int, int, int, int]
_QUERY, _CACHE = (4, 1, 32, 128), (4, 4096, 8, 128)
_on_xla = functools.partial(jaxops.dot_product_attention, implementation="xla")


def _case(
    name: str,
    shape: Shape,
    floor: float | None = None,
    *,
    key_shape: Shape | None = None,
    causal: bool = False,
    window: int | None = None,
    padded: bool = False,
    gradient: bool = False,
    bfloat16: bool = False,
) -> Case:
    key_shape = key_shape or shape
    (batch, queries, heads, size), keys = shape, key_shape[1]
    lengths = np.linspace(keys // 8, keys, batch).astype(np.int32)

    def inputs(rng: np.random.Generator) -> list[Any]:
        shapes = [shape, key_shape, key_shape] + [shape] * gradient
        dtype = jnp.bfloat16 if bfloat16 else np.float32
        return [rng.standard_normal(s, np.float32).astype(dtype) for s in shapes] + [
            lengths
        ] * padded

    def call(attention: Callable[..., Any], *arrays: Any) -> Any:
        attention = functools.partial(
            attention,
            is_causal=causal,
            local_window_size=None if window is None else (window, 0),
            key_value_seq_lengths=arrays[3] if padded else None,
        )
        if not gradient:
            return attention(*arrays[:3])
        out, pull = jax.vjp(attention, *arrays[:3])
        return out, *pull(arrays[3])

    seen = float(lengths.mean()) if padded else keys
    if causal:
        seen = np.minimum(np.arange(queries), keys if window is None else window).mean() + 1
    keywords = {"causal": causal, "window": window, "gradient": gradient, "bfloat16": bfloat16}
    # Two products give the output, and five the gradient.
    products = 7 if gradient else 2
    in_onnx = not (gradient or bfloat16 or window) and queries > 1
    return Case(
        name,
        inputs,
        functools.partial(call, jaxops.dot_product_attention),
        {
            "jax.nn": functools.partial(call, jax.nn.dot_product_attention),
            "xla": functools.partial(call, _on_xla),
        },
        floor,
        torch=("benchmarks.attention_torch:attention", keywords),
        onnx=functools.partial(onnx_runtime.attention, causal=causal) if in_onnx else None,
        yardsticks={"heads first": functools.partial(call, heads_first.attention)},
        flops=2 * products * batch * queries * seen * heads * size,
        tolerance=3e-2 if bfloat16 else 1e-4,
        against=["xla"] if queries == 1 else ["PyTorch", "ONNX Runtime"],
    )


def cases() -> list[Case]:
    """Returns the rows. Shapes are `[B, T, N, H]`, in float32 unless the name says otherwise."""
    medium, long = (1, 1024, 12, 64), (1, 4096, 8, 64)
    return [
        _case("[8, 128, 12, 64]", (8, 128, 12, 64), 1.1),
        _case("[1, 1024, 12, 64]", medium, 1.1),
        _case("[1, 1024, 12, 64] causal", medium, 1.5, causal=True),
        _case("[1, 4096, 8, 64] causal", long, 1.3, causal=True),
        _case("[1, 4096, 8, 64] causal, window 256", long, causal=True, window=256),
        _case(
            "[2, 1111, 6, 80] on 2 key heads, causal",
            (2, 1111, 6, 80),
            key_shape=(2, 1111, 2, 80),
            causal=True,
        ),
        _case("decode [4, 1, 32, 128] on [4, 4096, 8, 128]", _QUERY, 1.5, key_shape=_CACHE),
        _case(
            "decode [8, 1, 12, 64] on [8, 1024, 12, 64]",
            (8, 1, 12, 64),
            key_shape=(8, 1024, 12, 64),
        ),
        _case("[1, 1024, 12, 64] bfloat16", medium, bfloat16=True),
        _case("[8, 512, 12, 64] padded, 64 to 512 keys", (8, 512, 12, 64), padded=True),
        _case("[64, 32, 4, 32] padded, 4 to 32 keys", (64, 32, 4, 32), 1.2, padded=True),
        _case("[8, 128, 12, 64] with gradient", (8, 128, 12, 64), gradient=True),
        _case("[1, 1024, 12, 64] with gradient", medium, gradient=True),
        _case("[1, 1024, 12, 64] causal, with gradient", medium, 1.5, causal=True, gradient=True),
        _case("[1, 4096, 8, 64] causal, with gradient", long, 1.3, causal=True, gradient=True),
    ]


def notes() -> Iterator[str]:
    """Yields the measurements that are not a race against a peer."""
    yield _matrix_product()
    yield _decoding_early()
    for length in (16384, 163840):
        yield _long_gradient(length)


def _matrix_product(n: int = 2048) -> str:
    case = Case("", lambda rng: list(rng.standard_normal((2, n, n), np.float32)), jnp.matmul, {})
    rate = 2 * n**3 / measure(case)[OURS] / 1e9
    return f"- A float32 product of two {n} x {n} matrices runs at {rate:.0f} GFLOP/s."


def _decoding_early() -> str:
    def inputs(rng: np.random.Generator) -> list[Any]:
        arrays = [rng.standard_normal(s, np.float32) for s in (_QUERY, _CACHE, _CACHE)]
        return [*arrays, np.array([_CACHE[1] // 8, _CACHE[1]]) - 1]

    def decode(which: int, query: Any, key: Any, value: Any, positions: Any) -> Any:
        offset = positions[which]
        return jaxops.dot_product_attention(query, key, value, is_causal=True, query_offset=offset)

    early, late = (functools.partial(decode, which) for which in (0, 1))
    times = measure(Case("", inputs, early, {}, yardsticks={"end": late}))
    return (
        f"- Decoding at a traced position an eighth into the cache takes {times[OURS] * 1e3:.1f} "
        f"ms: {times['end'] / times[OURS]:.1f}x faster than at its end (floor 3x)."
    )


def _long_gradient(length: int) -> str:
    def loss(*arrays: Any) -> Any:
        return jnp.square(jaxops.dot_product_attention(*arrays, is_causal=True)).sum()

    x = jax.ShapeDtypeStruct((1, length, 8, 64), jnp.float32)
    start = time.perf_counter()
    compiled: Any = jax.jit(jax.grad(loss, (0, 1, 2))).lower(x, x, x).compile()
    seconds = time.perf_counter() - start
    return (
        f"- The gradient of {list(x.shape)} causal compiles in {seconds:.1f} s to "
        f"{compiled.as_text().count(' = ')} instructions, with "
        f"{compiled.memory_analysis().temp_size_in_bytes / 2**20:.0f} MiB of temporaries."
    )
