"""The forward pass as an online softmax: each tile of queries walks over chunks of keys."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.sharding import vary_like
from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.tile import (
    Chunk,
    Tile,
    capped_products,
    count_tiles,
    dropped,
    load_chunk,
    load_queries,
    only,
    product,
    with_bias,
)

Carry = TypeVar("Carry")


def over_chunks(
    tile: Tile, step: Callable[[Chunk, Carry], Carry], carry: Carry, enabled: Array | bool = True
) -> Carry:
    """Folds `step` over the chunks that hold a key in range of the tile, and no others."""
    (first, end), length = tile.key_span(), tile.plan.keys
    count = (end - first + length - 1) // length * enabled

    def body(i: Array, carry: Carry) -> Carry:
        return step(load_chunk(tile, first + i * length, length), carry)

    return lax.fori_loop(0, count, body, carry)


def _over_chunks_reversibly(
    tile: Tile, step: Callable[[Chunk, Carry], Carry], carry: Carry
) -> Carry:
    """Does the same with a fixed number of steps, which reverse mode needs."""
    (first, end), length = tile.key_span(), tile.plan.keys

    @jax.checkpoint
    def body(i: Array, carry: Carry) -> Carry:
        start = first + i * length
        return lax.cond(
            start < end, lambda: step(load_chunk(tile, start, length), carry), lambda: carry
        )

    return lax.fori_loop(0, math.ceil(tile.problem.num_keys / length), body, carry)


def forward(problem: Problem, plan: Plan, differentiable: bool = False) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp. Memory is linear, in derivatives too."""

    def body(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        tile = Tile(problem, plan, index)
        out, lse = _attend(tile, differentiable)
        return tile.put_queries(results[0], out), tile.put_queries(results[1], lse)

    out = jnp.zeros(problem.output_shape, problem.query.dtype)
    lse = jnp.zeros((*problem.output_shape[:-1], 1), problem.dtype)
    out, lse = lax.fori_loop(
        0,
        count_tiles(problem, plan),
        jax.checkpoint(body) if differentiable else body,
        vary_like((out, lse), problem.query),
    )
    return out, lse[..., 0]


def _attend(tile: Tile, differentiable: bool) -> tuple[Array, Array]:
    problem = tile.problem
    query, scale = load_queries(tile)

    def step(chunk: Chunk, state: tuple[Array, Array, Array]) -> Any:
        old_top, total, weighted = state
        # A padded query spoils only its own row of results, but every key's gradient.
        rows = only(chunk.live, query) if differentiable else query
        logits = with_bias(capped_products(tile, rows, scale, chunk), chunk)
        top = only(chunk.live, lax.stop_gradient(logits).max(-1, keepdims=True), -jnp.inf)
        top = jnp.maximum(old_top, top)
        shift = _finite_shift(top)
        weights, decay = jnp.exp(logits - shift), jnp.exp(old_top - shift)
        values = product(tile, "...gts,...sh->...gth", dropped(tile, chunk, weights), chunk.value)
        total = total * decay + only(chunk.live, weights.sum(-1, keepdims=True))
        return top, total, weighted * decay + only(chunk.live, values)

    rows = (*query.shape[:-1], 1)
    # A sink is a key with no value that every query has seen before the first chunk.
    sink = -jnp.inf if problem.sinks is None else tile.heads(problem.sinks[..., None, None])
    sink = jnp.broadcast_to(jnp.asarray(sink, problem.dtype), rows)
    top = lax.stop_gradient(sink)
    weighted = jnp.zeros((*rows[:-1], problem.value.shape[-1]), problem.dtype)
    state = vary_like((top, jnp.exp(sink - _finite_shift(top)), weighted), problem.query)
    loop: Any = _over_chunks_reversibly if differentiable else over_chunks
    top, total, weighted = loop(tile, step, state)
    total = jnp.where(top == -jnp.inf, 1, total)
    return weighted / total, top + jnp.log(total)


def _finite_shift(top: Array) -> Array:
    """Keeps -inf minus -inf, in a row that has seen nothing, from giving NaN."""
    return jnp.where(top == -jnp.inf, 0, top)
