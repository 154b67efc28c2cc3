"""Paged attention, and decoding steps on quantized caches."""

import dataclasses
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

_BATCH, _LONGEST, _HEADS, _KEY_HEADS, _SIZE, _PAGE = 16, 4096, 32, 8, 64, 16
_POOL = (_BATCH * _LONGEST // _PAGE, _PAGE, _KEY_HEADS, _SIZE)
_NAME = f"{_BATCH} sequences of 50 to {_LONGEST} keys"


def _inputs(rng: np.random.Generator, queries: int = 1) -> list[Any]:
    """Returns the query, the pools, the table and the lengths, then the same cache in order."""
    lengths = np.array([_LONGEST, *rng.integers(50, 1201, _BATCH - 1)], np.int32)
    table = rng.permutation(_POOL[0]).reshape(_BATCH, -1).astype(np.int32)
    pools = [rng.standard_normal(_POOL, np.float32) for _ in "kv"]
    query = rng.standard_normal((_BATCH, queries, _HEADS, _SIZE), np.float32)
    return [query, *pools, table, lengths, *(_in_order(x, table) for x in pools)]


def _in_order(pool: Any, table: Any) -> Any:
    return pool[table].reshape(len(table), -1, *pool.shape[2:])


def _paged(*arrays: Array, implementation: Any = None) -> Array:
    return jaxops.paged_attention(*arrays[:5], implementation=implementation)


def _gathered(attend: Callable[..., Array], *arrays: Array) -> Array:
    query, keys, values, table, lengths = arrays[:5]
    keys, values = _in_order(keys, table), _in_order(values, table)
    return attend(query, keys, values, key_value_seq_lengths=lengths)


def _contiguous(query: Array, *arrays: Array) -> Array:
    lengths, keys, values = arrays[-3:]
    offset = lengths - query.shape[1]
    return jaxops.dot_product_attention(query, keys, values, is_causal=True, query_offset=offset)


def _step(paged: bool, cache: list[Array], query: Array, table: Array, lengths: Array) -> Any:
    """Writes each sequence's last key and value, and attends. An 8-bit cache has two scales too."""
    last, new = lengths - 1, [query[:, :, :_KEY_HEADS], query[:, :, -_KEY_HEADS:]]
    if len(cache) > len(new):
        (keys, key_scale), (values, value_scale) = (jaxops.quantize(x, cache[0].dtype) for x in new)
        new = [keys, values, key_scale, value_scale]
    slots = table[jnp.arange(len(table)), last // _PAGE] * _PAGE + last % _PAGE
    cache = [
        jaxops.write_pages(x, y[:, 0], slots) if paged else jaxops.update_cache(x, y, last, axis=1)
        for x, y in zip(cache, new, strict=True)
    ]
    scales: Any = dict(zip(("key_scale", "value_scale"), cache[2:], strict=False))
    if paged:
        return cache, jaxops.paged_attention(query, cache[0], cache[1], table, lengths, **scales)
    scales |= {"is_causal": True, "query_offset": last}
    return cache, jaxops.dot_product_attention(query, cache[0], cache[1], **scales)


def _stepping(paged: bool, dtype: str) -> Callable[..., Array]:
    """Returns a step that keeps a cache of its own, which it donates from one call to the next."""
    step = jax.jit(functools.partial(_step, paged), donate_argnums=0)
    state: list[Any] = []

    def call(query: Array, keys: Array, values: Array, table: Array, n: Array, *rest: Any) -> Array:
        if not state:
            cache = [jnp.copy(x) for x in ((keys, values) if paged else rest)]
            if dtype != "float32":
                stored, scales = zip(*(jaxops.quantize(x, dtype) for x in cache), strict=True)
                cache = [*stored, *scales]
            state.append(cache)
        state[0], out = step(state[0], query, table, n)
        return out

    return call


def cases() -> Iterator[Case]:
    """Yields the rows."""
    on_xla = functools.partial(_paged, implementation="xla")
    gathered = functools.partial(_gathered, jax.nn.dot_product_attention)
    peers: dict[str, Any] = {"xla": on_xla, "gather, then jax.nn": gathered}
    decoding = Case(f"decode {_NAME}", _inputs, _paged, peers, 1.5)
    plain = functools.partial(_gathered, heads_first.attention)
    yield dataclasses.replace(decoding, yardsticks={"gather, then heads first": plain})
    contiguous = {"our contiguous cache": _contiguous}
    yield dataclasses.replace(decoding, name="decode the same", peers=contiguous, floor=0.75)
    yield Case("48 queries for each", functools.partial(_inputs, queries=48), _paged, contiguous)
    for paged in (True, False):
        for dtype in ("int8", "float8_e4m3fn"):
            yield Case(
                f"a step with its writes, {dtype}, {'paged' if paged else 'contiguous'}",
                _inputs,
                _stepping(paged, dtype),
                {"float32 cache": _stepping(paged, "float32")},
                floor=1 if dtype == "int8" else 0.8,
                tolerance=0.1,  # float8 has three bits after its point.
                jit=False,
            )


def notes() -> Iterator[str]:
    """Yields the temporaries of a step on two donated pools."""
    query, _, _, table, lengths, *_ = _inputs(np.random.default_rng(0))
    for dtype in map(jnp.dtype, ("float32", "int8", "float8_e4m3fn")):
        shape = (600 * 2**20 // dtype.itemsize // int(np.prod(_POOL[1:])), *_POOL[1:])
        cache = [jax.ShapeDtypeStruct(shape, dtype)] * 2
        cache += [jax.ShapeDtypeStruct(shape[:-1], jnp.float32)] * 2 * (dtype.itemsize == 1)
        step = jax.jit(functools.partial(_step, True), donate_argnums=0)
        memory: Any = step.lower(cache, query, table, lengths).compile().memory_analysis()
        used = memory.temp_size_in_bytes / 2**20
        yield f"A step on two {dtype} pools of 600 MiB has {used:.1f} MiB of temporaries."
