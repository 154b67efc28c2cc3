"""Ranges that are known when tracing. A kernel works them out for itself, and reads no array."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.attention import registers
from pallas_kernels.attention.engine import Index, divide


class Band(NamedTuple):
    """In a matrix of this size, row r sees the columns from `r + low` up to `r + high`."""

    low: int
    high: int
    rows: int
    columns: int

    def transposed(self) -> "Band":
        return Band(1 - self.high, 1 - self.low, self.columns, self.rows)

    def span(self, first_row: Index, rows: int, width: int) -> tuple[Array, ...]:
        """Returns the fields of the `visibility.Span` of some rows, in tiles of `width` columns."""
        top_start, top_end = self._range(first_row)
        bottom_start, bottom_end = self._range(jnp.minimum(first_row + rows, self.rows) - 1)
        live = top_start < bottom_end
        first, stop, first_inner, stop_inner = (
            jnp.where(live, divide(column, width)[0], 0)
            for column in (top_start, bottom_end + width - 1, bottom_start + width - 1, top_end)
        )
        return first, stop, first_inner, stop_inner

    def ranges(self, first_row: Index, rows: int) -> tuple[Array, Array]:
        """Returns each row's start and end."""
        return self._range(registers.positions(rows) + first_row)

    def _range(self, row: Index) -> tuple[Array, Array]:
        start, end = (jnp.minimum(jnp.maximum(row + x, 0), self.columns) for x in self[:2])
        return start, end
