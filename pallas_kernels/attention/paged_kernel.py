"""A block of paged attention: some queries of one sequence, on one key head's share of its keys.

A block's rows are the heads of a group for one token after another, so decoding and prefill are
one kernel. Every operand is read where it lies, by the numbers of its rows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import indexed, registers, softmax, splits
from pallas_kernels.attention.engine import Index, Ref, Work, divide
from pallas_kernels.attention.gathering import Gathering, Rows
from pallas_kernels.attention.registers import COLUMNS, ROWS, spread
from pallas_kernels.attention.softmax import Running, Scoring
from pallas_kernels.attention.tiles import Tiles

_KEYS, _VALUES = 0, 1
# A step reads so many of the table's entries one by one, to see if it need look at every key's.
_FEW_ENTRIES = 5


class Operands(NamedTuple):
    """The kernel's operands, with all axes flattened but a vector's."""

    query: Ref  # [tokens * N, H]
    keys: Ref  # [P * page * K, H]
    values: Ref
    table: Ref  # [B, most pages]
    start: Ref  # [tokens]. Within a sequence neither edge of the range ever falls.
    end: Ref
    runs: Ref  # [tiles, 3]: the sequence, and the first and stop of the rows `token * group + head`
    key_scale: Ref | None
    value_scale: Ref | None
    traced_scale: Ref | None


class Geometry(NamedTuple):
    """What is static about a call."""

    pool: int
    page: int
    key_heads: int
    group: int
    scale_strides: tuple[tuple[int, ...], ...]  # of the key's and the value's, along [P, page, K]
    scoring: Scoring
    tiles: Tiles


class _Keys(NamedTuple):
    """The keys that one split of a block visits."""

    refs: Operands
    geometry: Geometry
    sequence: Array
    head: Index
    first: Array
    stop: Array

    def step_start(self, step: Index) -> Array:
        return self.first + step * self.geometry.tiles.columns

    def locate(self, step: Index, along: int) -> tuple[Array, Array, Array]:
        """Returns which of a step's keys exist, and a page and row in bounds for each."""
        shape, table = self.geometry, self.refs.table.at[self.sequence]
        position = registers.positions(shape.tiles.columns, along) + self.step_start(step)
        entry, row = divide(position, shape.page)
        page = indexed.gather(table, jnp.minimum(entry, table.shape[0] - 1), along)
        exists = (position < self.stop) & (page >= 0) & (page < shape.pool)
        return exists, jnp.where(exists, page, 0), row

    def streamed(self, step: Index) -> list[Rows]:
        exists, page, row = self.locate(step, ROWS)
        numbers = (page * self.geometry.page + row) * self.geometry.key_heads + self.head
        return [Rows(ref, jnp.where(exists, numbers, -1)) for ref in self.refs[1:3]]

    def scales(self, step: Index) -> list[Array | None]:
        """Returns the scales of a step's keys and of its values, 0 where there is no key."""
        refs = (self.refs.key_scale, self.refs.value_scale)
        if all(ref is None for ref in refs):
            return [None, None]
        exists, page, row = self.locate(step, COLUMNS)

        def read(ref: Ref, strides: tuple[int, ...]) -> Array:
            index = page * strides[0] + row * strides[1] + self.head * strides[2]
            return jnp.where(exists, indexed.gather(ref, index, COLUMNS), 0)

        pairs = zip(refs, self.geometry.scale_strides, strict=True)
        return [None if ref is None else read(ref, strides) for ref, strides in pairs]

    def hide_missing(self, logits: Array, step: Index) -> Array:
        """Hides the keys whose page is not in the pool. Hardly any step has one."""

        def hide(logits: Array) -> Array:
            exists = self.locate(step, COLUMNS)[0].astype(jnp.int32)
            return jnp.where(spread(exists, logits.shape, COLUMNS) != 0, logits, -jnp.inf)

        shape, first = self.geometry, self.step_start(step)
        count = -(-(shape.tiles.columns - 1) // shape.page) + 1
        if count > _FEW_ENTRIES:
            return hide(logits)
        last = jnp.minimum(first + shape.tiles.columns, self.stop) - 1
        low, high = (divide(position, shape.page)[0] for position in (first, last))
        pages = [self.refs.table[self.sequence, jnp.minimum(low + i, high)] for i in range(count)]
        missing = functools.reduce(jnp.logical_or, ((n < 0) | (n >= shape.pool) for n in pages))
        return lax.cond(missing, hide, lambda logits: logits, logits)


def describe(position: Sequence[Index], refs: Operands, *outputs: Ref, geometry: Geometry) -> Work:
    """Writes a split's weighted values, largest logit and sum of weights, for `splits.join`."""
    (run, head, split), tiles, group = position, geometry.tiles, geometry.group
    sequence, first_row, stop_row = (refs.runs[run, i] for i in range(3))
    last_row = jnp.maximum(stop_row - 1, 0)
    top, bottom = (divide(row, group)[0] for row in (jnp.minimum(first_row, last_row), last_row))

    first, stop = refs.start[top], jnp.where(first_row < stop_row, refs.end[bottom], 0)
    in_range, _ = divide(jnp.maximum(stop - first, 0) + tiles.columns - 1, tiles.columns)
    skipped, steps = splits.own_steps(in_range, split, outputs[0].shape[0])
    keys = _Keys(refs, geometry, sequence, head, first + skipped * tiles.columns, stop)
    first_inner, stop_inner = refs.start[bottom], refs.end[top]

    def rows() -> tuple[Array, Array]:
        """Returns each row's token, and its number in the query, or -1 past the run's end."""
        # Read again, or the results would hold registers all through the loop.
        first_row, stop_row = refs.runs[run, 1], refs.runs[run, 2]
        row = registers.positions(tiles.rows) + first_row
        token, member = divide(jnp.minimum(row, jnp.maximum(stop_row - 1, 0)), group)
        number = (token * geometry.key_heads + head) * group + member
        return token, jnp.where(row < stop_row, number, -1)

    def logits_of(products: Array, step: Index) -> Array:
        traced = None if refs.traced_scale is None else refs.traced_scale[0]
        logits, column = geometry.scoring.logits(products, (), traced)[0], keys.step_start(step)

        def key_range() -> tuple[Array, Array]:
            start, end = (indexed.gather(ref, rows()[0]) for ref in (refs.start, refs.end))
            return start - column, end - column

        on_edge = (column < first_inner) | (column + tiles.columns > stop_inner)
        logits = softmax.hide_outside_range(logits, on_edge, key_range, COLUMNS)
        return keys.hide_missing(logits, step)

    def one_step(engine: Gathering, step: Array, carry: Any) -> Any:
        (total, state, unit), (key_scale, value_scale) = carry, keys.scales(step)
        [products] = engine.products((*engine.resident(), engine.wait(_KEYS, step)))
        engine.release(_KEYS, step)
        if key_scale is not None:
            products *= spread(key_scale, products.shape, COLUMNS)
        state, weights, decay = state.absorb(logits_of(products, step), geometry.scoring)
        if value_scale is not None:
            weights *= spread(value_scale, weights.shape, COLUMNS)
        if unit is not None:
            weights, decay, unit = _within_one(weights, decay, unit)
        faded = total * spread(decay, total.shape)
        [total] = engine.accumulate([faded], (weights, engine.wait(_VALUES, step)))
        engine.release(_VALUES, step)
        return total, state, unit

    def compute(engine: Gathering) -> None:
        has_unit = refs.value_scale is not None and refs.query.dtype == jnp.float16
        unit = registers.filled((tiles.rows,), 0) if has_unit else None
        carry = registers.filled((tiles.rows, refs.values.shape[1]), 0), Running.empty(tiles.rows)
        step = functools.partial(one_step, engine)
        total, state, unit = lax.fori_loop(0, steps, step, (*carry, unit))
        total = total if unit is None else total * spread(unit, total.shape)
        results = (total, state.peak * geometry.scoring.unit, state.mass)
        for ref, result in zip(outputs, results, strict=True):
            indexed.scatter(ref.at[split], rows()[1], result)

    return Work(lambda _: [Rows(refs.query, rows()[1])], keys.streamed, steps, compute)


def _within_one(weights: Array, decay: Array, unit: Array) -> tuple[Array, Array, Array]:
    """Keeps scaled weights in float16's range: a row's total counts in units of its largest."""
    earlier = unit * decay
    unit = jnp.maximum(earlier, abs(weights).max(COLUMNS))
    inverse = 1 / jnp.maximum(unit, jnp.finfo(jnp.float32).tiny)
    return weights * spread(inverse, weights.shape), earlier * inverse, unit
