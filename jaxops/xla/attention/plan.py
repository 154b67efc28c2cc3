"""Chooses tile sizes."""

import math
from typing import NamedTuple

from jaxops.xla.attention.problem import Problem

# On a CPU, a step's logits and its copies of keys and values should stay in the last-level cache.
_CPU_LOGITS = 2**20
_CPU_COPIED = 2**20
# With fewer rows than this in each product, reading the keys takes longer than using them.
FEW_ROWS = 32
# On an accelerator each step is a round of kernel launches, so it should be as large as memory
# comfortably allows: this many float32 logits are 256 MiB.
_ACCELERATOR_LOGITS = 2**26
# Derivatives hold several arrays of logits at once, on a device that is not known yet.
TWIN_LOGITS = 2**20


class Plan(NamedTuple):
    """The extent of one step: on each of the problem's lanes, in queries, and in keys."""

    block: tuple[int, ...]
    queries: int
    keys: int
    on_cpu: bool


def cpu_plan(problem: Problem) -> Plan:
    """Returns cache-sized tiles, of as many heads as fit."""
    # Packing the keys for a product costs as much as about 30 queries, which wants long tiles;
    # the keys that a tile computes only to mask them want short ones.
    side = 512
    if problem.has_ranges:
        side = 128 if problem.reach <= 512 else 256 if problem.reach <= 2048 else 512
    queries = even_tile(problem.num_queries, max(side // problem.group, 128))
    keys = side if problem.group * queries >= FEW_ROWS else 256
    keys = _key_tile(problem, queries, keys)
    block = fit_block(problem, keys, _CPU_LOGITS // (problem.group * queries * keys))
    return Plan(block, queries, keys, on_cpu=True)


def wide_plan(problem: Problem, logits: int = _ACCELERATOR_LOGITS) -> Plan:
    """Returns tiles that span all heads and sequences, and so can be sharded over either."""
    area = max(logits // (math.prod(problem.lanes) * problem.group), 128**2)
    queries = even_tile(problem.num_queries, min(math.isqrt(area), max(problem.reach, 512)))
    # The limit lets a step of decoding skip most of a long cache.
    keys = _key_tile(problem, queries, min(area // queries, 4096))
    return Plan(problem.lanes, queries, keys, on_cpu=False)


def fit_block(problem: Problem, keys: int, limit: int) -> tuple[int, ...]:
    """Returns the largest block of at most `limit` lanes whose keys and values fit in cache."""
    limit = min(limit, _CPU_COPIED // (keys * (problem.key.shape[-1] + problem.value.shape[-1])))
    block: list[int] = []
    for size in reversed(problem.lanes):
        fits = range(1, max(min(size, limit), 1) + 1)
        block.insert(0, max(n for n in fits if size % n == 0))
        limit //= block[0]
    return tuple(block)


def even_tile(length: int, largest: int) -> int:
    """Returns the size, a multiple of 16, of the fewest equal tiles that cover `length`."""
    count = math.ceil(length / largest)
    return min(math.ceil(length / count / 16) * 16, length)


def _key_tile(problem: Problem, queries: int, largest: int) -> int:
    span = problem.reach + queries - 1
    if span < problem.num_keys:
        return min(even_tile(span, max(largest, 512)), problem.num_keys)
    return even_tile(problem.num_keys, largest)
