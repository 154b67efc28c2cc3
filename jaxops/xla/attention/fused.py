"""The CPU's fastest forward pass: each tile of queries meets all of its keys at once.

XLA fuses product, bias, softmax and product into one kernel that never stores the logits,
provided that there is one result. So this path has no log-sum-exp, and its widths must be static.
It compiles a few widths, and sorts the tiles by the narrowest that covers their keys.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.xla.attention.chunk import (
    capped_products,
    load_chunk,
    load_queries,
    only,
    sum_over_keys,
    with_bias,
)
from jaxops.xla.attention.plan import FEW_ROWS, Plan, cpu_queries, fit_block
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.tile import Tile, count_tiles

# Beyond this many keys, one head's no longer stay in a core's cache from one query to the next.
_WIDEST = 2048
# Each width is one more loop to compile.
_MOST_WIDTHS = 8
# Bounds the memory where XLA does store the logits, as it does for some sizes and versions.
_MOST_LOGITS = 2**24


def make_plan(problem: Problem) -> Plan | None:
    """Returns tiles whose `keys` covers any tile's range, or None if this path does not suit."""
    if problem.return_residual or problem.sinks is not None or problem.dropout_seeds is not None:
        return None
    queries = cpu_queries(problem)
    keys = min(problem.reach + queries - 1, problem.num_keys)
    if keys > _WIDEST or problem.group * queries < FEW_ROWS:
        return None
    limit = _MOST_LOGITS // (problem.group * queries * keys)
    # The reach holds for one sequence: the windows of two may lie anywhere.
    block = fit_block(problem, keys, limit, one_range=keys < problem.num_keys)
    return Plan(block, queries, keys, on_cpu=True)


def forward(problem: Problem, plan: Plan) -> Array:
    """Returns the output."""
    indices = jnp.arange(count_tiles(problem, plan), dtype=jnp.int32)
    out = jnp.zeros(problem.output_shape, problem.query.dtype)

    def attend(width: int, order: Array, i: Array, out: Array) -> Array:
        tile = Tile(problem, plan, order[i])
        return tile.put_queries(out, _attend(tile, width))

    widths = _widths(problem, plan)
    if len(widths) == 1:
        return lax.fori_loop(0, len(indices), functools.partial(attend, widths[0], indices), out)

    first, end = jax.vmap(lambda i: Tile(problem, plan, i).key_span())(indices)
    spans = jnp.subtract(end, first)
    order = jnp.argsort(spans)
    bounds = (spans[:, None] <= np.array([0, *widths])).sum(0)
    # A loop for each width, since XLA may copy the whole output into and out of a `switch`.
    for i, width in enumerate(widths):
        out = lax.fori_loop(bounds[i], bounds[i + 1], functools.partial(attend, width, order), out)
    return out


def _widths(problem: Problem, plan: Plan) -> list[int]:
    """Returns the widths to compile, in rising order."""
    if not problem.has_ranges:
        return [plan.keys]
    step = max(min(plan.queries, 256), math.ceil(plan.keys / _MOST_WIDTHS / 16) * 16, 128)
    widths = [*range(step, plan.keys, step), plan.keys]
    if problem.band is None:
        return widths
    first = np.arange(0, problem.num_queries, plan.queries).clip(
        max=problem.num_queries - plan.queries
    )
    low, high = first + problem.band[0], first + plan.queries - 1 + problem.band[1]
    spans = high.clip(0, problem.num_keys) - low.clip(0, problem.num_keys)
    kept = [plan.keys]
    for width in reversed(widths[:-1]):
        # A width must save 2% of the work to be worth compiling.
        if (spans <= width).sum() * (kept[0] - width) > 0.02 * spans.sum():
            kept.insert(0, width)
    return kept


def _attend(tile: Tile, width: int) -> Array:
    chunk = load_chunk(tile, tile.key_span()[0], width)
    logits = with_bias(capped_products(tile, *load_queries(tile), chunk), chunk)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    values = sum_over_keys(tile, weights, chunk.value)
    return only(chunk.live, lax.optimization_barrier(values / weights.sum(-1, keepdims=True)))
