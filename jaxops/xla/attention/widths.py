"""Loops over tiles that each process all their keys at once, which needs a static key count.

A few key counts, or widths, are compiled. Each tile uses the narrowest that covers its keys.
"""

import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.xla.attention.chunk import Chunk, load_chunk
from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.runs import fixed_runs, known_spans
from jaxops.xla.attention.tile import Tile, count_tiles

Carry = TypeVar("Carry")

# Each width is one more loop to compile.
_MOST_WIDTHS = 8


def over_tiles(
    problem: Problem,
    plan: Plan,
    step: Callable[[Tile, Chunk, Carry], Carry],
    carry: Carry,
    once: bool = False,
) -> Carry:
    """Calls `step` with a carry, each tile and its keys. A tile with no keys may be skipped.

    `plan.keys` must cover any tile's range. `once` is as in `Tile`.
    """
    count = count_tiles(problem, plan)

    def visit(width: int, order: Array | None, i: Array | int, carry: Carry) -> Carry:
        tile = Tile(problem, plan, i if order is None else order[i], once)
        first = tile.key_span()[0] if width < problem.num_keys else 0
        return step(tile, load_chunk(tile, first, width), carry)

    if runs := fixed_runs(problem, plan):
        for start, stop, keys in runs:
            body = functools.partial(visit, min(keys, plan.keys), None)
            carry = lax.fori_loop(start, stop, body, carry)
        return carry

    widths = _widths(problem, plan)
    if len(widths) == 1:
        body = functools.partial(visit, widths[0], None)
        return body(0, carry) if count == 1 else lax.fori_loop(0, count, body, carry)

    indices = jnp.arange(count, dtype=jnp.int32)
    first, end = jax.vmap(lambda i: Tile(problem, plan, i, once).key_span())(indices)
    spans = jnp.subtract(end, first)
    order = jnp.argsort(spans)
    bounds = (spans[:, None] <= np.array([0, *widths])).sum(0)
    # A loop for each width, since XLA may copy the whole carry into and out of a `switch`.
    for i, width in enumerate(widths):
        body = functools.partial(visit, width, order)
        carry = lax.fori_loop(bounds[i], bounds[i + 1], body, carry)
    return carry


def _widths(problem: Problem, plan: Plan) -> list[int]:
    """Returns the widths to compile, in rising order."""
    if not problem.has_ranges:
        return [plan.keys]
    step = max(min(plan.queries, 256), math.ceil(plan.keys / _MOST_WIDTHS / 16) * 16, 128)
    widths = [*range(step, plan.keys, step), plan.keys]
    if problem.band is None:
        return widths
    spans = known_spans(problem, plan)
    kept = [plan.keys]
    for width in reversed(widths[:-1]):
        # A width must save 2% of the work to be worth compiling.
        if (spans <= width).sum() * (kept[0] - width) > 0.02 * spans.sum():
            kept.insert(0, width)
    return kept
