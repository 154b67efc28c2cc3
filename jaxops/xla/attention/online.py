"""The forward pass as an online softmax: each tile of queries walks over chunks of keys."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.sharding import vary_like
from jaxops.xla.attention import in_place, mods
from jaxops.xla.attention.chunk import (
    Chunk,
    adjusted,
    capped_products,
    dropped,
    load_chunk,
    load_queries,
    load_sinks,
    only,
    scale_and_cap,
    sum_over_keys,
)
from jaxops.xla.attention.plan import Plan, is_decoding
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.runs import over_plans
from jaxops.xla.attention.tile import Scale, Tile, count_tiles
from jaxops.xla.attention.views import Index

Carry = TypeVar("Carry")
# The running state: the largest logit, the sum of exp(logit - largest), and the weighted values.
_Softmax = tuple[Array, Array, Array]


def over_chunks(
    tile: Tile,
    step: Callable[[Index, Carry], Carry],
    carry: Carry,
    enabled: Array | bool = True,
    skipped: Index = 0,
) -> Carry:
    """Calls `step` with a carry and the first key of each chunk in the tile's range."""
    (first, end), length = tile.key_span(), tile.plan.keys
    first += skipped
    if tile.problem.blocks is not None:
        return _over_open_chunks(tile, step, carry, first, end * enabled)
    count = (tile.plan.chunks or (end - first + length - 1) // length) * enabled
    return lax.fori_loop(0, count, lambda i, carry: step(first + i * length, carry), carry)


def _over_open_chunks(
    tile: Tile, step: Callable[[Index, Carry], Carry], carry: Carry, first: Index, end: Index
) -> Carry:
    """Loops over chunks, each from the next key whose block the mask leaves open."""
    find = functools.partial(mods.next_open_key, tile, mods.open_keys(tile))

    def body(state: tuple[Array, Carry]) -> tuple[Array, Carry]:
        return find(state[0] + tile.plan.keys), step(*state)

    return lax.while_loop(lambda state: state[0] < end, body, (find(first), carry))[1]


def _over_long_chunks_first(tile: Tile, step: Callable[..., Carry], carry: Carry) -> Carry:
    """Loops over long chunks, then short ones. `step` also takes the chunk's length."""
    (first, end), long = tile.key_span(), tile.plan.long_keys
    assert long is not None
    count = (end - first) // long
    carry = lax.fori_loop(0, count, lambda i, carry: step(first + i * long, carry, long), carry)
    return over_chunks(tile, step, carry, skipped=count * long)


def _over_chunks_reversibly(
    tile: Tile, step: Callable[[Index, Carry], Carry], carry: Carry
) -> Carry:
    """Loops over chunks with a fixed number of steps, which reverse mode needs."""
    (first, end), length = tile.key_span(), tile.plan.keys

    flags = None if tile.problem.blocks is None else mods.open_keys(tile)

    @jax.checkpoint
    def body(i: Array, carry: Carry) -> Carry:
        start = first + i * length
        key = start if flags is None else mods.next_open_key(tile, flags, start)
        needed = key < jnp.minimum(start + length, end)
        return lax.cond(needed, lambda: step(start, carry), lambda: carry)

    return lax.fori_loop(0, math.ceil(tile.problem.num_keys / length), body, carry)


def forward(problem: Problem, plan: Plan, differentiable: bool = False) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp. Memory is linear, in derivatives too."""

    def body(plan: Plan, index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        tile = Tile(problem, plan, index)
        out, lse = _attend(tile, differentiable)
        return tile.put_queries(results[0], out), tile.put_queries(results[1], lse)

    out = jnp.zeros(problem.output_shape, problem.output_dtype)
    lse = jnp.zeros((*problem.output_shape[:-1], 1), problem.dtype)
    results = vary_like((out, lse), problem.query)
    if differentiable:
        step = jax.checkpoint(functools.partial(body, plan))
        out, lse = lax.fori_loop(0, count_tiles(problem, plan), step, results)
    else:
        out, lse = over_plans(problem, plan, body, results)
    return out, lse[..., 0]


def _attend(tile: Tile, differentiable: bool) -> tuple[Array, Array]:
    problem = tile.problem
    # Otherwise a padded query's NaN would reach the gradient of a traced scale.
    query, scale = load_queries(tile, scaled=not differentiable)
    softmax = _softmax
    if tile.plan.on_cpu and not is_decoding(query.shape[-2], tile.plan.keys):
        # It needs to know beforehand which rows are all -inf.
        softmax = _packed_softmax if problem.score_mod is None else _softmax
    elif tile.plan.on_cpu and in_place.suits(query):
        softmax = _softmax_in_place

    def step(first: Index, state: _Softmax, length: int = tile.plan.keys) -> _Softmax:
        chunk = load_chunk(tile, first, length)
        # A padded query spoils only its own row of results, but every key's gradient.
        rows = only(chunk.live, query) if differentiable else query
        top, total, weighted = softmax(tile, chunk, rows, scale)
        live = chunk.live
        return _merge(state, (only(live, top, -jnp.inf), only(live, total), only(live, weighted)))

    rows = (*query.shape[:-1], 1)
    # A sink is a key with no value that every query has seen before the first chunk.
    given = -jnp.inf if problem.sinks is None else load_sinks(tile)
    given = jnp.broadcast_to(jnp.asarray(given, problem.dtype), rows)
    sink = jnp.where(given == jnp.inf, jnp.finfo(given.dtype).max, given)  # inf - inf is NaN.
    top = lax.stop_gradient(sink)
    weighted = jnp.zeros((*rows[:-1], problem.value.shape[-1]), problem.dtype)
    state = vary_like((top, jnp.exp(sink - _finite_shift(top)), weighted), problem.query)
    loop: Any = over_chunks if tile.plan.long_keys is None else _over_long_chunks_first
    loop = _over_chunks_reversibly if differentiable else loop
    top, total, weighted = loop(tile, step, state)
    total = jnp.where(total == 0, 1, total)
    return weighted / total, jnp.where(given == jnp.inf, given, top + jnp.log(total))


def _softmax(tile: Tile, chunk: Chunk, query: Array, scale: Scale) -> _Softmax:
    top, total, weights = _weigh(tile, chunk, capped_products(tile, query, scale, chunk))
    return top, total, sum_over_keys(tile, weights, chunk.value)


def _softmax_in_place(tile: Tile, chunk: Chunk, query: Array, scale: Scale) -> _Softmax:
    products = in_place.products(tile, query, chunk)
    top, total, weights = _weigh(tile, chunk, scale_and_cap(tile, products, scale))
    return top, total, in_place.sum_over_keys(tile, weights, chunk)


def _weigh(tile: Tile, chunk: Chunk, capped: Array) -> tuple[Array, Array, Array]:
    """Returns the largest logit, the sum of the weights, and the weights after dropout."""
    logits = adjusted(tile, capped, chunk)
    top = lax.stop_gradient(logits).max(-1, keepdims=True)
    weights = jnp.exp(logits - _finite_shift(top))
    return top, weights.sum(-1, keepdims=True), dropped(tile, chunk, weights)


def _packed_softmax(tile: Tile, chunk: Chunk, query: Array, scale: Scale) -> _Softmax:
    """Computes a chunk's softmax in one CPU fusion that never stores the logits.

    Such a fusion has one result, so the two statistics are appended to it as extra columns.
    """
    logits = adjusted(tile, capped_products(tile, query, scale, chunk), chunk)
    top = logits.max(-1, keepdims=True)
    weights = jnp.exp(logits - top)
    weighted = sum_over_keys(tile, dropped(tile, chunk, weights), chunk.value)
    weighted = jnp.pad(weighted, [(0, 0), (0, 0), (0, 2)])
    top_column, total_column = np.eye(weighted.shape[-1], dtype=weighted.dtype)[-2:]
    packed = weighted + top * top_column + weights.sum(-1, keepdims=True) * total_column
    packed = lax.optimization_barrier(packed)
    return packed[..., -2:-1], packed[..., -1:], packed[..., :-2]


def _merge(a: _Softmax, b: _Softmax) -> _Softmax:
    top = jnp.maximum(a[0], b[0])
    share_a, share_b = (jnp.exp(part[0] - _finite_shift(top)) for part in (a, b))
    return top, a[1] * share_a + b[1] * share_b, a[2] * share_a + b[2] * share_b


def _finite_shift(top: Array) -> Array:
    """Keeps -inf minus -inf, in a row that has seen nothing, from giving NaN."""
    return jnp.where(top == -jnp.inf, 0, top)
