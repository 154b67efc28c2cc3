"""The backward pass for long rows: each chunk's probabilities follow from the log-sum-exp."""

import jax.numpy as jnp
from jax import Array

from jaxops.core.casts import rounded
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

# A log-sum-exp beyond this is rounded by more than 2**-16 in float32. With a bias of -1e9 on a
# whole row, it has lost the logarithm of the sum altogether.
_COARSE_LSE = 256


def gradients(
    problem: Problem,
    plan: Plan,
    outputs: tuple[Array, Array],
    cotangents: tuple[Array, Array | None],
    zeros: Gradients,
) -> Gradients:
    """Returns the gradients for which there are `zeros`."""
    out, lse = outputs
    d_out, d_lse = cotangents

    def body(plan: Plan, index: Array, sums: Gradients) -> Gradients:
        tile = Tile(problem, plan, index, once=True)
        d_rows = tile.pinned(tile.queries(d_out).astype(problem.dtype))
        d_total = None if d_lse is None else tile.queries(d_lse[..., None])
        outputs = tile.queries(out), tile.queries(lse[..., None])
        return _tile_gradients(tile, *outputs, d_rows, d_total, sums)

    return over_plans(problem, plan, body, zeros)


def sink_gradient(
    problem: Problem, outputs: tuple[Array, Array], cotangents: tuple[Array, Array | None]
) -> Array:
    """Returns the gradient of the sinks: logits like any other, whose value is zero."""
    assert problem.sinks is not None
    (out, lse), (d_out, d_lse) = outputs, cotangents
    d_total = None if d_lse is None else d_lse[..., None]
    baseline = _baseline(out, d_out.astype(problem.dtype), d_total)[..., 0]
    time_axis = -1 if problem.heads_first else -2
    share = jnp.exp(jnp.expand_dims(problem.sinks, time_axis) - lse)
    gradient = -jnp.where(lse == -jnp.inf, 0, share * baseline).sum(time_axis)
    shared = tuple(i for i, n in enumerate(problem.sinks.shape) if n < gradient.shape[i])
    return gradient.sum(shared, keepdims=True)


def _baseline(out: Array, d_out: Array, d_lse: Array | None) -> Array:
    """Returns b in `d_logits = p * (d_p - b)`. A padded query's NaN cotangent stays out of it."""
    baseline = jnp.where(out != 0, out * d_out, 0).sum(-1, keepdims=True)
    return baseline if d_lse is None else baseline - d_lse


def _tile_gradients(
    tile: Tile, out: Array, lse: Array, d_out: Array, d_lse: Array | None, sums: Gradients
) -> Gradients:
    problem = tile.problem
    query, scale = load_queries(tile)
    lse = jnp.where(lse == -jnp.inf, 0, lse)
    # Dividing these by the rows' true sums corrects every product that the probabilities enter.
    correction = _rounding_correction(tile, query, scale, lse)
    # The baseline must come from the very numbers that those products take.
    d_out = rounded(d_out * correction, operand_dtype(tile))
    baseline = _baseline(out, d_out, None if d_lse is None else d_lse * correction)

    def step(first: Index, sums: Gradients) -> Gradients:
        chunk = load_chunk(tile, first, tile.plan.keys)
        live = chunk.live if problem.padded else None
        rows, d_rows = only(live, query), only(live, d_out)
        capped = capped_products(tile, rows, scale, chunk)
        p = jnp.exp(adjusted(tile, capped, chunk) - lse)
        d_p = dropped(tile, chunk, pairwise(tile, d_rows, chunk.value))
        softmax = Softmax(capped, p, p * (d_p - only(live, baseline)))
        return add_chunk(tile, chunk, softmax, rows, scale, d_rows, sums)

    return end_tile(tile, sums, over_chunks(tile, step, begin_tile(sums, query, problem.dtype)))


def _rounding_correction(tile: Tile, query: Array, scale: Scale, lse: Array) -> Array:
    """Returns 1 over each row's sum of `exp(logits - lse)`. It costs nothing on usual rows."""
    coarse = jnp.abs(lse) > _COARSE_LSE

    def step(first: Index, total: Array) -> Array:
        chunk = load_chunk(tile, first, tile.plan.keys)
        logits = adjusted(tile, capped_products(tile, query, scale, chunk), chunk)
        return total + only(chunk.live, jnp.exp(logits - lse).sum(-1, keepdims=True))

    total = jnp.zeros_like(lse)
    if tile.problem.sinks is not None:
        total = jnp.exp(load_sinks(tile) - lse)
    total = over_chunks(tile, step, total, enabled=coarse.any())
    return jnp.where(coarse & (total != 0), 1 / total, 1)
