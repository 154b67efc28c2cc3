"""Fits the work to the device: tile sizes, and what the CPU can multiply."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

from jaxops.xla.attention.problem import Problem

# On a CPU, a step's logits and its copies of keys and values should stay in the last-level cache.
_CPU_LOGITS = 2**20
_CPU_COPIED = 2**21
# Beyond this many keys, one head's no longer stay in a core's cache from one query to the next.
_WIDEST_FORWARD = 2048
# Where the range moves with the query, chunks skip as well as widths do, and compile sooner.
_WIDEST_SLOPED_FORWARD = 512
# Against saving the log-sum-exp, taking the softmax again wins on rows of up to 512 keys. At this
# many it costs up to an eighth more if the output is needed too, and a fifth less if it is not.
_WIDEST_BACKWARD = 1024
# Bounds the memory where XLA stores a fused kernel's logits, as for some sizes and versions.
_CPU_FUSED_LOGITS = 2**22
# Copying this many keys and values takes as long as the fixed cost of a step.
_WORTH_A_STEP = 2**17
# With fewer rows than this, a product reuses each key too little to hide the cost of reading it.
_FEW_ROWS = 32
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
    queries = cpu_queries(problem)
    rows = problem.group * queries
    if is_decoding(rows, problem.num_keys):
        # Short chunks let a step of decoding stop soon after its position. Its copies are read
        # only once, so they are kept to half the usual size, nearer the core.
        keys = _key_tile(problem, queries, 256)
        limit = _CPU_COPIED // (2 * keys * (problem.key.shape[-1] + problem.value.shape[-1]))
    else:
        keys = _key_tile(problem, queries, min(max(_cpu_side(problem), 256), 512))
        limit = _CPU_LOGITS // (rows * keys)
    return Plan(fit_block(problem, keys, limit), queries, keys, on_cpu=True)


def fused_forward_plan(problem: Problem) -> Plan | None:
    """Returns a CPU's tiles for `fused.forward`, or None if it does not suit."""
    if problem.return_residual or problem.sinks is not None:
        return None
    stores_logits = problem.dropout_seeds is not None
    plan = _whole_rows(problem, _CPU_LOGITS if stores_logits else _CPU_FUSED_LOGITS)
    decoding = is_decoding(problem.group * plan.queries, plan.keys)
    widest = _WIDEST_SLOPED_FORWARD if problem.sloped else _WIDEST_FORWARD
    return None if plan.keys > widest or decoding else plan


def has_short_rows(problem: Problem) -> bool:
    """Tells whether `fused.gradients` serves, so that the forward pass need save nothing.

    The two passes must agree, so nothing counts that `vmap`, sharding or the device may change.
    """
    return problem.sinks is None and _widest(problem) <= _WIDEST_BACKWARD


def fused_backward_plan(problem: Problem, on_cpu: bool) -> Plan:
    """Returns the tiles for `fused.gradients`."""
    if on_cpu:
        return _whole_rows(problem, _CPU_LOGITS)
    rows = _ACCELERATOR_LOGITS // (math.prod(problem.lanes) * problem.group * _widest(problem))
    queries = _even_tile(problem.num_queries, min(max(rows, 128), max(problem.reach, 512)))
    keys = min(_widest(problem) + queries - 1, problem.num_keys)
    return Plan(problem.lanes, queries, keys, on_cpu=False)


def _widest(problem: Problem) -> int:
    """Returns the most keys between the first and last that a position sees, in any sequence."""
    return problem.num_keys if problem.band is None else min(problem.reach, problem.num_keys)


def _whole_rows(problem: Problem, logits: int) -> Plan:
    queries = cpu_queries(problem)
    keys = min(problem.reach + queries - 1, problem.num_keys)
    # The reach holds for one sequence: the windows of two may lie anywhere.
    one_range = keys < problem.num_keys
    block = fit_block(problem, keys, logits // (problem.group * queries * keys), one_range)
    return Plan(block, queries, keys, on_cpu=True)


def is_decoding(rows: int, keys: int) -> bool:
    """Tells whether a product has so few rows that reading its keys is the larger cost."""
    return rows < _FEW_ROWS and keys > 4 * rows


def cpu_queries(problem: Problem) -> int:
    """Returns the number of queries in a tile."""
    if problem.reach < min(512, problem.num_keys) and problem.lanes[-1] * problem.group >= 8:
        # A narrow window hides much of any tile, and enough heads make a short one worth a step.
        return _even_tile(problem.num_queries, 64)
    return _even_tile(problem.num_queries, max(_cpu_side(problem) // problem.group, 128))


@functools.cache
def cpu_has_bfloat16() -> bool:
    """Tells whether the CPU multiplies bfloat16. If not, widening each tile first is faster."""
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def _cpu_side(problem: Problem) -> int:
    # Each tile copies and packs its keys, which wants long tiles. At the edge of its range it
    # computes logits only to hide them, which wants tiles well short of the range.
    if not problem.has_ranges:
        return 1024
    if not problem.sloped or problem.reach > 4096:
        return 512
    return 256 if problem.reach > 512 else 128


def wide_plan(problem: Problem, logits: int = _ACCELERATOR_LOGITS) -> Plan:
    """Returns tiles that span all heads and sequences, and so can be sharded over either."""
    area = max(logits // (math.prod(problem.lanes) * problem.group), 128**2)
    queries = _even_tile(problem.num_queries, min(math.isqrt(area), max(problem.reach, 512)))
    # The limit lets a step of decoding skip most of a long cache.
    keys = _key_tile(problem, queries, min(area // queries, 4096))
    return Plan(problem.lanes, queries, keys, on_cpu=False)


def fit_block(problem: Problem, keys: int, limit: int, one_range: bool = False) -> tuple[int, ...]:
    """Returns the largest block of at most `limit` lanes whose keys and values fit in cache.

    With `one_range`, sequences whose ranges of keys may differ never share a block.
    """
    copied = keys * (problem.key.shape[-1] + problem.value.shape[-1])
    limit = min(limit, _CPU_COPIED // copied)
    # A block visits every key that one of its sequences needs, so large ones go alone.
    one_range |= copied * problem.lanes[-1] >= _WORTH_A_STEP
    differs = [one_range and n > 1 for n in problem.key_start.shape[:-1]] + [False]
    block: list[int] = []
    for size, alone in zip(problem.lanes[::-1], differs[::-1], strict=True):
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
