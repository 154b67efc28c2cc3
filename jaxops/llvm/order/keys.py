"""Maps numbers to keys that sort in their order, and back. Numbers are read as integers' bits."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops.llvm.codegen.values import Value, index, minimum, where

# A float64 key holds a rank above so many bits of position, and above both a bit that keeps it a
# normal number. Unlike int64, float64 has a vector minimum on every processor.
POSITION_BITS = 29
_OFFSET = 2**61 + (2**31 << POSITION_BITS)
LAST_RANK = 2**31 - 1


class Order(NamedTuple):
    """The numbers' type, and the direction."""

    dtype: Any
    descending: bool

    @property
    def is_floating(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def bits(self) -> str:
        """The integer type that stands for `dtype` in memory."""
        return f"{'uint' if self.dtype.kind in 'ub' else 'int'}{8 * self.dtype.itemsize}"

    @property
    def sign(self) -> int:
        """A float's sign bit, extended to int32."""
        return -(2 ** (8 * self.dtype.itemsize - 1))

    def rank(self, bits: Value) -> Value:
        """Returns int32. Both zeros get one rank, and so do all NaNs."""
        rank = bits.astype("int32")
        if self.is_floating:
            magnitude, infinity = (
                rank & ~self.sign,
                int(np.array(np.inf, self.dtype).view(self.bits)),
            )
            rank = where(magnitude > infinity, ~self.sign, where(rank < 0, -magnitude, magnitude))
        return rank ^ self._flipped

    def number(self, rank: Value) -> Value:
        """Undoes `rank`."""
        rank ^= self._flipped
        return where(rank < 0, -rank | self.sign, rank) if self.is_floating else rank

    @property
    def _flipped(self) -> int:
        return -int(self.descending) ^ (self.sign if self.dtype == np.uint32 else 0)


def with_position(rank: Value, position: Value, present: Value) -> Value:
    """Returns a float64 key, which is inf for what is not present."""
    bits = (index(rank) << POSITION_BITS) + _OFFSET + index(position)
    return where(present, bits.view("float64"), math.inf)


def position_of(key: Value) -> Value:
    """Returns int32, and -1 for a key of inf."""
    return where(key == math.inf, -1, key.view("int64").astype("int32") & 2**POSITION_BITS - 1)


def last_rank_before(key: Value) -> Value:
    """Returns a bound on the ranks at later positions that sort before `key`."""
    rank = key.view("int64") - _OFFSET >> POSITION_BITS
    return minimum(where(rank > ~LAST_RANK, rank - 1, rank), LAST_RANK).astype("int32")
