"""Chooses tile sizes for the device."""

import math
from typing import NamedTuple

from jaxops.xla import tuning
from jaxops.xla.attention.problem import Problem

# On an accelerator each step is a round of kernel launches, so it should be as large as memory
# comfortably allows: this many float32 logits are 256 MiB.
_ACCELERATOR_LOGITS = 2**26
# Derivatives hold several arrays of logits at once, on a device that is not known yet.
DIFFERENTIABLE_LOGITS = 2**20
# Shorter tiles leave an accelerator's matrix units idle.
_SHORTEST_WIDE_TILE = 128


class Plan(NamedTuple):
    """The extent of one step: on each axis of the problem's `kv_heads`, in queries, and in keys.

    With `long_keys`, the forward pass uses chunks of that length first. With `chunks`, every tile
    visits that many chunks, whether or not they are in range.
    """

    block: tuple[int, ...]
    queries: int
    keys: int
    on_cpu: bool
    long_keys: int | None = None
    chunks: int | None = None


def online_plan(problem: Problem) -> Plan:
    """Returns the tiles of the passes that walk over chunks of keys."""
    return cpu_plan(problem) if problem.is_tuned else wide_plan(problem, _wide_logits(problem))


def _wide_logits(problem: Problem) -> int:
    return tuning.FUSED_LOGITS if problem.on_cpu else _ACCELERATOR_LOGITS


def cpu_plan(problem: Problem) -> Plan:
    """Returns cache-sized tiles, of as many heads as fit."""
    queries = cpu_queries(problem)
    rows = problem.group * queries
    if is_decoding(rows, problem.num_keys):
        # Short chunks let a step of decoding stop soon after its position. Its copies are read
        # only once, so they are kept to half the usual size, nearer the core.
        keys = _key_tile(problem, queries, tuning.SHORTEST_CHUNK)
        read = keys * (problem.key.shape[-1] + problem.value.shape[-1])
        plan = Plan(
            fit_block(problem, keys, tuning.for_all_cores(tuning.STEP_COPIED) // (2 * read)),
            queries,
            keys,
            True,
        )
        small = math.prod(plan.block) * read < tuning.for_all_cores(tuning.SMALL_DECODING_STEP)
        long = tuning.LONG_DECODING_CHUNK
        far = problem.reach >= 2 * long and problem.blocks is None
        return plan._replace(long_keys=long) if small and far else plan
    longest = min(max(_cpu_side(problem), tuning.SHORTEST_CHUNK), tuning.LONGEST_CHUNK)
    keys = _key_tile(problem, queries, longest)
    block = fit_block(problem, keys, tuning.for_all_cores(tuning.STEP_LOGITS) // (rows * keys))
    return _lengthened(problem, Plan(block, queries, keys, True))


def _lengthened(problem: Problem, plan: Plan) -> Plan:
    """Makes a tile longer where its heads are too few to give each core its share."""
    share = tuning.for_all_cores(tuning.STEP_LOGITS) - tuning.STEP_LOGITS
    # At the edges of a moving range, a longer tile would compute mostly masked logits.
    longest = problem.reach // 4 if problem.sloped or problem.blocks is not None else math.inf
    while 2 * math.prod(plan.block) * problem.group * plan.queries * plan.keys <= share:
        options = [
            plan._replace(keys=_key_tile(problem, plan.queries, 2 * plan.keys)),
            plan._replace(queries=_even_tile(problem.num_queries, 2 * plan.queries)),
        ]
        longer = [p for p in options if p[1:3] > plan[1:3] and max(p.queries, p.keys) <= longest]
        if not longer:
            break
        plan = min(longer, key=lambda p: max(p.queries, p.keys))
    return plan


def fused_forward_plan(problem: Problem) -> Plan | None:
    """Returns a CPU's tiles for `fused.forward`, or None if it does not suit."""
    saves_residual = problem.saving and not has_short_rows(problem)
    if problem.needs_residual or saves_residual or not _may_fuse(problem):
        return None
    computed = (problem.dropout_seeds, problem.bias_mod, problem.mask_mod)
    stores_logits = any(x is not None for x in computed)
    plan = _whole_rows(problem, tuning.STEP_LOGITS if stores_logits else tuning.FUSED_LOGITS)
    decoding = is_decoding(problem.group * plan.queries, plan.keys)
    widest = tuning.WIDEST_SLOPED_FORWARD if problem.sloped else tuning.WIDEST_FORWARD
    return None if plan.keys > widest or decoding else plan


def _may_fuse(problem: Problem) -> bool:
    return problem.sinks is None and problem.score_mod is None and problem.blocks is None


def has_short_rows(problem: Problem) -> bool:
    """Tells whether `fused.gradients` applies, which needs nothing from the forward pass.

    A CPU's forward pass then omits the log-sum-exp. The two passes must agree, so on a CPU the
    answer depends on nothing that `vmap` or sharding may change.
    """
    if not _may_fuse(problem):
        return False
    if problem.on_cpu:
        return _widest(problem) <= tuning.WIDEST_BACKWARD
    return _whole_rows_that_fit(problem) >= min(problem.num_queries, _SHORTEST_WIDE_TILE)


def _whole_rows_that_fit(problem: Problem) -> int:
    return _wide_logits(problem) // (math.prod(problem.kv_heads) * problem.group * _widest(problem))


def fused_backward_plan(problem: Problem) -> Plan:
    """Returns the tiles for `fused.gradients`."""
    if problem.is_tuned:
        return _whole_rows(problem, tuning.STEP_LOGITS)
    rows = max(_whole_rows_that_fit(problem), _SHORTEST_WIDE_TILE)
    queries = _even_tile(problem.num_queries, min(rows, max(problem.reach, 512)))
    keys = min(_widest(problem) + queries - 1, problem.num_keys)
    return Plan(problem.kv_heads, queries, keys, on_cpu=False)


def _widest(problem: Problem) -> int:
    """Returns the most keys between the first and last that a position sees, in any sequence."""
    return problem.num_keys if problem.band is None else min(problem.reach, problem.num_keys)


def _whole_rows(problem: Problem, logits: int) -> Plan:
    queries = cpu_queries(problem)
    keys = min(problem.reach + queries - 1, problem.num_keys)
    # `reach` bounds one sequence's span. Different sequences' windows may lie anywhere.
    one_range = keys < problem.num_keys
    kv_heads = tuning.for_all_cores(logits) // (problem.group * queries * keys)
    block = fit_block(problem, keys, kv_heads, one_range)
    return Plan(block, queries, keys, on_cpu=True)


def is_decoding(rows: int, keys: int) -> bool:
    """Tells whether a matmul has so few rows that reading its keys is the larger cost."""
    return rows < tuning.DECODING_ROWS and keys > 4 * rows


def cpu_queries(problem: Problem) -> int:
    """Returns the number of queries in a tile."""
    narrow = problem.reach < min(tuning.NARROW_WINDOW, problem.num_keys)
    if narrow and problem.kv_heads[-1] * problem.group >= tuning.NARROW_HEADS:
        return _even_tile(problem.num_queries, tuning.NARROW_TILE)
    longest = max(_cpu_side(problem) // problem.group, tuning.SHORTEST_TILE)
    return _even_tile(problem.num_queries, longest)


def _cpu_side(problem: Problem) -> int:
    if problem.blocks is not None:
        return tuning.BLOCKED_TILE
    if not problem.has_ranges:
        return tuning.UNMASKED_TILE
    fitting = [rows for reach, rows in tuning.SLOPED_TILES.items() if problem.reach <= reach]
    return min(fitting) if problem.sloped and fitting else tuning.LEVEL_TILE


def wide_plan(problem: Problem, logits: int) -> Plan:
    """Returns tiles that span all heads and sequences, and so can be sharded over either."""
    area = max(logits // (math.prod(problem.kv_heads) * problem.group), _SHORTEST_WIDE_TILE**2)
    queries = _even_tile(problem.num_queries, min(math.isqrt(area), max(problem.reach, 512)))
    # The limit lets a step of decoding skip most of a long cache.
    keys = _key_tile(problem, queries, min(area // queries, 4096))
    return Plan(problem.kv_heads, queries, keys, on_cpu=False)


def fit_block(problem: Problem, keys: int, limit: int, one_range: bool = False) -> tuple[int, ...]:
    """Returns the largest block of at most `limit` key heads whose keys and values fit in cache.

    With `one_range`, sequences whose ranges of keys may differ never share a block.
    """
    copied = keys * (problem.key.shape[-1] + problem.value.shape[-1])
    limit = min(limit, tuning.for_all_cores(tuning.STEP_COPIED) // copied)
    # A block visits every key that any of its sequences needs, so a large sequence gets its own.
    one_range |= copied * problem.kv_heads[-1] >= tuning.for_all_cores(tuning.WORTH_A_STEP)
    differs = [one_range and n > 1 for n in problem.key_start.shape[:-1]] + [False]
    block: list[int] = []
    for size, alone in zip(problem.kv_heads[::-1], differs[::-1], strict=True):
        most = 1 if alone else max(min(size, limit), 1)
        block.insert(0, max(n for n in range(1, most + 1) if size % n == 0))
        limit //= block[0]
    return tuple(block)


def _even_tile(length: int, largest: int) -> int:
    """Returns the size, a multiple of 16, of the fewest equal tiles that cover `length`."""
    count = math.ceil(length / largest)
    return min(math.ceil(length / count / 16) * 16, length)


def _key_tile(problem: Problem, queries: int, largest: int) -> int:
    span = problem.reach + queries - 1
    if span < problem.num_keys:
        return min(_even_tile(span, max(largest, 512)), problem.num_keys)
    return _even_tile(problem.num_keys, largest)
