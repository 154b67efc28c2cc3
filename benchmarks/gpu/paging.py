"""Paged attention beside a contiguous cache, and beside gathering the pages for cuDNN."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks.gpu.attention import GROUP, check, draw
from benchmarks.gpu.timing import print_header, print_row, seconds_per_call

# The sequences, their keys, the queries of each, the key heads, and the head size.
CASES = {"decode": (64, 4096, 1, 8, 128), "prefill": (4, 4096, 512, 8, 128)}
TINY_CASES = {"decode": (2, 64, 1, 1, 64), "prefill": (1, 64, 16, 1, 64)}
PAGE = 16


def _in_order(pool: Array, table: Array) -> Array:
    return pool[table].reshape(len(table), -1, *pool.shape[2:])


def _gathered(tiny: bool, query: Array, keys: Array, values: Array, table: Array) -> Array:
    """Is for decoding alone, since the causal mask of `jax.nn` cannot be offset."""
    stock: Literal["xla", "cudnn"] = "xla" if tiny else "cudnn"
    cache = _in_order(keys, table), _in_order(values, table)
    return jax.nn.dot_product_attention(query, *cache, implementation=stock)


def _microseconds(function: Callable[..., Any], tiny: bool, *arrays: Any, **keywords: Any) -> str:
    call = functools.partial(jax.jit(function), *arrays, **keywords)
    return f"{seconds_per_call(call, tiny) * 1e6:.0f}"


def run(tiny: bool) -> None:
    """Checks each case against XLA in float32, then times it."""
    columns = ["case", "paged", "our contiguous cache, bfloat16", "gather, then cuDNN, bfloat16"]
    print_header(f"Attention on pages of {PAGE}, microseconds", columns)
    paged: Any = functools.partial(jaxops.paged_attention, implementation="pallas")
    for name, (batch, length, queries, heads, size) in (TINY_CASES if tiny else CASES).items():
        pool = (batch * length // PAGE, PAGE, heads, size)
        query, keys, values = draw((batch, queries, GROUP * heads, size), pool, pool)
        table = jnp.asarray(np.random.default_rng(0).permutation(pool[0]).reshape(batch, -1))
        contiguous = functools.partial(
            jaxops.dot_product_attention, is_causal=True, query_offset=length - queries
        )
        peers = [
            _microseconds(
                contiguous, tiny, query, _in_order(keys, table), _in_order(values, table)
            ),
            _microseconds(functools.partial(_gathered, tiny), tiny, query, keys, values, table)
            if queries == 1
            else "n/a",
        ]
        for dtype in ("bfloat16", "int8", "float8_e4m3fn"):
            arrays: Any = [keys, values, table, jnp.full(batch, length)]
            options: dict[str, Any] = {}
            if dtype != "bfloat16":
                for i, scale in enumerate(("key_scale", "value_scale")):
                    arrays[i], options[scale] = jaxops.quantize(arrays[i], dtype)
            if jaxops.explain(jaxops.paged_attention, query, *arrays, **options)[0].passed_over:
                continue  # This GPU has no float8.
            wide = query.astype(jnp.float32)
            expected: Any = jaxops.paged_attention(wide, *arrays, implementation="xla", **options)
            check(f"{name}, {dtype}", [paged(query, *arrays, **options)], [expected])
            ours = _microseconds(paged, tiny, query, *arrays, **options)
            print_row([f"{name}, {dtype}", ours, *peers])
