"""The backward pass for long rows: each chunk's probabilities follow from the log-sum-exp."""

import jax.numpy as jnp
from jax import Array

from jaxops.core.casts import rounded
from jaxops.numerics.attention_gradients import COARSE_LSE, baseline
from jaxops.xla.attention.chunk import (
    adjusted,
    capped_products,
    dropped,
    load_chunk,
    load_queries,
    load_sinks,
    only,
    operand_dtype,
    pairwise,
)
from jaxops.xla.attention.online import over_chunks
from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.runs import over_plans
from jaxops.xla.attention.sums import Gradients, Softmax, add_chunk, begin_tile, end_tile
from jaxops.xla.attention.tile import Scale, Tile
from jaxops.xla.attention.views import Index


def gradients(
    problem: Problem,
    plan: Plan,
    outputs: tuple[Array, Array],
    cotangents: tuple[Array, Array | None],
    zeros: Gradients,
) -> Gradients:
    """Returns the gradients that have an initial value in `zeros`."""
    out, lse = outputs
    d_out, d_lse = cotangents

    def body(plan: Plan, index: Array, sums: Gradients) -> Gradients:
        tile = Tile(problem, plan, index, once=True)
        d_rows = tile.pinned(tile.queries(d_out).astype(problem.dtype))
        d_total = None if d_lse is None else tile.queries(d_lse[..., None])
        outputs = tile.queries(out), tile.queries(lse[..., None])
        return _tile_gradients(tile, *outputs, d_rows, d_total, sums)

    return over_plans(problem, plan, body, zeros)


def _tile_gradients(
    tile: Tile, out: Array, lse: Array, d_out: Array, d_lse: Array | None, sums: Gradients
) -> Gradients:
    problem = tile.problem
    query, scale = load_queries(tile)
    lse = jnp.where(lse == -jnp.inf, 0, lse)
    # Dividing these by the true row sums corrects every matmul that uses the probabilities.
    correction = _rounding_correction(tile, query, scale, lse)
    # The baseline must be computed from exactly the values that those matmuls use.
    d_out = rounded(d_out * correction, operand_dtype(tile))
    b = baseline(out, d_out, None if d_lse is None else d_lse * correction)

    def step(first: Index, sums: Gradients) -> Gradients:
        chunk = load_chunk(tile, first, tile.plan.keys)
        live = chunk.live if problem.padded else None
        rows, d_rows = only(live, query), only(live, d_out)
        capped = capped_products(tile, rows, scale, chunk)
        p = jnp.exp(adjusted(tile, capped, chunk) - lse)
        d_p = dropped(tile, chunk, pairwise(tile, d_rows, chunk.value))
        softmax = Softmax(capped, p, p * (d_p - only(live, b)))
        return add_chunk(tile, chunk, softmax, rows, scale, d_rows, sums)

    return end_tile(tile, sums, over_chunks(tile, step, begin_tile(sums, query, problem.dtype)))


def _rounding_correction(tile: Tile, query: Array, scale: Scale, lse: Array) -> Array:
    """Returns 1 over each row's sum of `exp(logits - lse)`. It costs nothing on usual rows."""
    coarse = (jnp.abs(lse) > COARSE_LSE) & (lse != jnp.inf)  # An infinite sink leaves no weight.

    def step(first: Index, total: Array) -> Array:
        chunk = load_chunk(tile, first, tile.plan.keys)
        logits = adjusted(tile, capped_products(tile, query, scale, chunk), chunk)
        return total + only(chunk.live, jnp.exp(logits - lse).sum(-1, keepdims=True))

    total = jnp.zeros_like(lse)
    if tile.problem.sinks is not None:
        total = jnp.exp(load_sinks(tile) - lse)
    total = over_chunks(tile, step, total, enabled=coarse.any())
    return jnp.where(coarse & (total != 0), 1 / total, 1)
