"""Which calls the kernels take, and how their work is cut into tasks."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core import cpu as host
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.attention.block import most_rows
from jaxops.llvm.codegen.tile import tile_shape

# A thread's scratch grows with the head size.
_LARGEST_HEAD = 4096
# Positions are int32 in a vector.
_LONGEST = 2**31 - 2**10
# With fewer tasks for each core, the last ones would leave cores idle.
_TASKS_PER_CORE = 6
# A smaller block spends too much on copying keys, and a smaller part on being joined.
_FEWEST_ROWS, _FEWEST_KEYS = 64, 128


def unsupported_reason(operands: dict[str, Any], rows: int, keys: int) -> str | None:
    """Takes the operands by name, the most rows of a key head, and the most keys."""
    if reason := arrays.unsupported_reason(**operands):
        return reason
    if max(operands["key"].shape[-1], operands["value"].shape[-1]) > _LARGEST_HEAD:
        return f"the head size is over {_LARGEST_HEAD}"
    return "positions do not fit int32" if max(rows, keys) > _LONGEST else None


def is_bfloat16(*operands: Array | None) -> bool:
    """Takes the query, the key, the value, and their scales, which are float32 if present."""
    return all(x is None or x.dtype == jnp.bfloat16 for x in operands)


def few_queries(cpu: Cpu, group: int) -> int:
    """Returns the most queries that `decode` takes, since they would leave most of a strip idle."""
    return max(min(_strip_width(cpu) // (2 * group), 4), 1)


def _strip_width(cpu: Cpu) -> int:
    return tile_shape(cpu)[1] * cpu.lanes


def block_rows(cpu: Cpu, rows: int, heads: int, features: int) -> int:
    """Returns the rows of a block, given those of each key head and the number of key heads."""
    width, cores = _strip_width(cpu), host.cores()
    fewest = _FEWEST_ROWS if heads * rows >= cores * _FEWEST_ROWS else width
    wanted = min(-(-cores * _TASKS_PER_CORE // heads), -(-rows // fewest))
    blocks = max(-(-rows // most_rows(cpu, features)), wanted)
    return -(-rows // (blocks * width)) * width


def key_parts(sequences: int, keys: int) -> int:
    """Returns the number of parts that `decode` cuts each sequence's keys into."""
    return max(min(-(-host.cores() * _TASKS_PER_CORE // sequences), keys // _FEWEST_KEYS), 1)


def nanoseconds(cpu: Cpu, rows: int, keys: int, features: int) -> float:
    """Estimates one core's time for so many rows in all, with `features` products for each pair."""
    return rows * (keys + 32) * (features + 16) / (4 * cpu.lanes)
