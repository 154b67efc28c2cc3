"""`flex_attention` beside stock JAX, which gets a ready dense bias or mask."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks import heads_first
from benchmarks.harness import Case

_SHAPE, _BUCKETS = (1, 4096, 8, 64), 257


def alibi(score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    """Has the slopes for eight heads."""
    return score - 0.5 ** (h + 1) * (q - k)


def window_and_start(b: Any, h: Any, q: Any, k: Any) -> Any:
    """Keeps the last 256 keys and the first 64."""
    return (k <= q) & ((q - k < 256) | (k < 64))


def _relative(table: Array, score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return score + table[h, jnp.clip(k - q + _BUCKETS // 2, 0, _BUCKETS - 1)]


def _inputs(extra: Callable[..., Any], shape: tuple[int, ...] = _SHAPE) -> Callable[..., Any]:
    """`extra` makes the fourth array from the indices."""
    indices = np.ogrid[:1, : shape[2], : shape[1], : shape[1]]
    return lambda rng: [*rng.standard_normal((3, *shape), np.float32), extra(*indices)]


def _learnt(query: Array, key: Array, value: Array, table: Array) -> Array:
    return jaxops.flex_attention(query, key, value, score_mod=functools.partial(_relative, table))


def _learnt_dense(
    query: Array, key: Array, value: Array, table: Array, attend: Any = jax.nn.dot_product_attention
) -> Array:
    positions = jnp.arange(query.shape[1])
    bias = _relative(table, 0, 0, slice(None), positions[:, None], positions)
    return attend(query, key, value, bias[None])


def _with_gradients(attend: Callable[..., Array], *arrays: Array) -> Any:
    out, pull = jax.vjp(attend, *arrays)
    return out, pull(out)


def cases() -> Iterator[Case]:
    """Yields the rows."""
    stock, shape = jax.nn.dot_product_attention, list(_SHAPE)
    yield Case(
        f"ALiBi, causal, {shape}",
        _inputs(lambda *indices: alibi(0, *indices).astype(np.float32)),
        lambda *xs: jaxops.flex_attention(*xs[:3], score_mod=alibi, is_causal=True),
        {"jax.nn": functools.partial(stock, is_causal=True)},
        5,
        yardsticks={"heads first": functools.partial(heads_first.attention, is_causal=True)},
    )
    yield Case(
        f"a window of 256 and the first 64 keys, {shape}",
        _inputs(window_and_start),
        lambda *xs: jaxops.flex_attention(*xs[:3], mask_mod=window_and_start),
        {"jax.nn": lambda q, k, v, mask: stock(q, k, v, mask=mask)},
        8,
        yardsticks={"heads first": lambda q, k, v, mask: heads_first.attention(q, k, v, mask=mask)},
    )
    table = np.cos(np.arange(12 * _BUCKETS, dtype=np.float32)).reshape(12, -1)
    inputs = _inputs(lambda *_: table, (1, 1024, 12, 64))
    plain = functools.partial(_learnt_dense, attend=heads_first.attention)
    name = "a relative table, [1, 1024, 12, 64]"
    yield Case(name, inputs, _learnt, {"jax.nn": _learnt_dense}, yardsticks={"heads first": plain})
    ours, theirs, plain = (
        functools.partial(_with_gradients, f) for f in (_learnt, _learnt_dense, plain)
    )
    yield Case(
        "the same with all gradients",
        inputs,
        ours,
        {"jax.nn": theirs},
        yardsticks={"heads first": plain},
        tolerance=1e-3,
    )


def notes() -> Iterator[str]:
    """Yields the temporaries of a long sequence."""
    x, table = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((1, 16384, 4, 64), (4, _BUCKETS)))
    used = []
    for attend in (_learnt, _learnt_dense):
        program = jax.jit(functools.partial(_with_gradients, attend)).lower(x, x, x, table)
        memory: Any = program.compile().memory_analysis()
        used.append(f"{memory.temp_size_in_bytes / 2**20:.0f} MiB")
    yield f"At {list(x.shape)} the last row has {used[0]} of temporaries, and jax.nn {used[1]}."
