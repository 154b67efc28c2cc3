"""Gives an accelerator's loops static trip counts, to avoid a host sync at each step."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from jax import Array, lax

from jaxops.xla.attention.plan import Plan
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.tile import count_tiles

Carry = TypeVar("Carry")
# Each run of tiles is compiled separately. With this many runs, causal attention does a quarter
# more work than necessary.
_MOST_RUNS = 4
# Processing this many logits, or keys, takes about as long as a few host syncs.
_WORTH_A_WAIT = 2**24


def known_spans(problem: Problem, plan: Plan) -> np.ndarray[Any, Any]:
    """Returns the most keys in the range of each run of queries, for a problem with a `band`."""
    assert problem.band is not None
    first = np.arange(0, problem.num_queries, plan.queries)
    first = first.clip(max=problem.num_queries - plan.queries)
    low, high = first + problem.band[0], first + plan.queries - 1 + problem.band[1]
    return high.clip(0, problem.num_keys) - low.clip(0, problem.num_keys)


def fixed_runs(problem: Problem, plan: Plan) -> list[tuple[int, int, int]] | None:
    """Returns the first tile, the stop, and the most keys in range, of each run of tiles.

    None means that trip counts should come from the key ranges at run time.
    """
    if problem.on_cpu:
        return None
    count = count_tiles(problem, plan)
    if problem.band is not None:
        spans = known_spans(problem, plan)
        edges = np.unique(np.linspace(0, count, _MOST_RUNS + 1).astype(int)).tolist()
        if spans.min() * _MOST_RUNS >= spans.max() * (_MOST_RUNS - 1):
            edges = [0, count]
        return [(a, b, max(int(spans[a:b].max()), 1)) for a, b in itertools.pairwise(edges)]
    keys = problem.num_keys
    if math.prod(problem.key_start.shape[:-1]) == 1:  # Two sequences' windows may lie anywhere.
        keys = min(keys, problem.reach + plan.queries - 1)
    per_key = max(problem.group * problem.num_queries, problem.key.shape[-1])
    small = math.prod(problem.kv_heads) * per_key * keys <= _WORTH_A_WAIT
    return [(0, count, keys)] if small or (count == 1 and keys <= plan.keys) else None


def over_plans(
    problem: Problem, plan: Plan, body: Callable[[Plan, Array, Carry], Carry], carry: Carry
) -> Carry:
    """Calls `body` with a carry and each tile's index. Its plan may fix the number of chunks."""
    for first, stop, keys in fixed_runs(problem, plan) or [(0, count_tiles(problem, plan), 0)]:
        own = plan._replace(chunks=math.ceil(keys / plan.keys) or None)
        carry = lax.fori_loop(first, stop, lambda i, carry, own=own: body(own, i, carry), carry)
    return carry
