"""Attention for short rows, where each tile of queries processes all of its keys at once.

XLA:CPU fuses both matmuls, the bias and the softmax into one pass that never materializes the
logits, provided that the fusion has one result. So the forward pass returns no log-sum-exp, and the
backward pass needs none: it recomputes the softmax, and uses nothing from the forward pass.
"""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.xla.attention.chunk import (
    Chunk,
    adjusted,
    capped_products,
    dropped,
    load_queries,
    only,
    operand_dtype,
    pairwise,
    sum_over_keys,
)
from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.sums import Gradients, Softmax, add_chunk, begin_tile, end_tile
from jaxops.xla.attention.tile import Tile
from jaxops.xla.attention.widths import over_tiles
from jaxops.xla.passes import floored


def forward(problem: Problem, plan: Plan) -> Array:
    """Returns the output."""

    def step(tile: Tile, chunk: Chunk, out: Array) -> Array:
        logits = adjusted(tile, capped_products(tile, *load_queries(tile), chunk), chunk)
        weights = jnp.exp(logits - logits.max(-1, keepdims=True))
        values = sum_over_keys(tile, dropped(tile, chunk, weights), chunk.value)
        values = lax.optimization_barrier(values / weights.sum(-1, keepdims=True))
        return tile.put_queries(out, only(chunk.live, values))

    return over_tiles(problem, plan, step, jnp.zeros(problem.output_shape, problem.output_dtype))


def gradients(
    problem: Problem, plan: Plan, cotangents: tuple[Array, Array | None], zeros: Gradients
) -> Gradients:
    """Returns the gradients that have an initial value in `zeros`."""
    d_out, d_lse = cotangents

    def step(tile: Tile, chunk: Chunk, sums: Gradients) -> Gradients:
        live = chunk.live if problem.padded else None
        query, scale = load_queries(tile, live)
        capped = capped_products(tile, query, scale, chunk)
        weights = _exponentials(adjusted(tile, capped, chunk), plan.on_cpu)
        # Dividing the rows' cotangents by their totals saves dividing every weight.
        total = weights.sum(-1, keepdims=True)
        share = lax.optimization_barrier(jnp.where(total == 0, 0, 1 / total))
        if operand_dtype(tile) != problem.dtype:
            # In half precision the divided cotangents would be rounded again, or underflow.
            weights, share = lax.optimization_barrier(weights * share), jnp.ones_like(share)
        d_rows = tile.pinned(only(live, tile.queries(d_out)).astype(problem.dtype) * share)
        d_weights = dropped(tile, chunk, pairwise(tile, d_rows, chunk.value))
        baseline = (weights * d_weights).sum(-1, keepdims=True)
        if d_lse is not None:
            baseline -= only(live, tile.queries(d_lse[..., None]))
        d_logits = lax.optimization_barrier(weights * (d_weights - baseline * share))
        softmax, inside = Softmax(capped, weights, d_logits), begin_tile(sums, query, problem.dtype)
        return end_tile(tile, sums, add_chunk(tile, chunk, softmax, query, scale, d_rows, inside))

    return over_tiles(problem, plan, step, zeros, once=True)


def _exponentials(logits: Array, on_cpu: bool) -> Array:
    """Returns `exp(logits - largest)`, or 0 in a row of nothing but -inf."""
    top = floored(lax.max, logits, (logits.ndim - 1,), jnp.finfo(logits.dtype).min, on_cpu)
    return lax.optimization_barrier(jnp.exp(logits - top))
