"""Validates a batch's page table, and reduces it to one range of keys per query."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.arguments import as_positions, clamp_positions
from jaxops.core.sharding import Signature, with_inferred_shardings
from jaxops.numerics.packing import edges_passed, running_max
from jaxops.ops.attention.key_range import FARTHEST, Window


class Paging(NamedTuple):
    """The page table `[B, max pages]`, the key lengths `[B]`, and optional query starts."""

    table: Any
    lengths: Any
    starts: Any


def read_paging(
    table: Any,
    lengths: Any,
    starts: Any,
    rows: tuple[int, ...],
    pages: tuple[int, ...],
    before: int | None,
) -> Paging:
    """Checks the paging arrays against the queries, `[B, T]` or `[tokens]`, and the pool."""
    table = as_positions(table, "page_table")
    if table.ndim != 2 or (starts is None and table.shape[0] != rows[0]):
        raise ValueError(
            f"page_table must have shape [B, most pages]{f' with B = {rows[0]}' * (starts is None)}"
            f", got {table.shape}; give each sequence one row"
        )
    batch, width = table.shape
    lengths = as_positions(lengths, "key_lengths", low=0)
    if lengths.shape != (batch,):
        raise ValueError(
            f"key_lengths must have shape [B] = ({batch},), got {lengths.shape}; "
            "give one length for each row of page_table"
        )
    room = width * pages[1]
    if _known(lengths) and isinstance(room, int) and (lengths > room).any():
        raise ValueError(
            f"key_lengths must be at most {room}, the {width} pages of {pages[1]} in a row of "
            f"page_table, got {lengths.max()}; widen the table"
        )
    starts = None if starts is None else _read_starts(starts, batch, rows[0])
    if _known(table, lengths, *(() if starts is None else [starts])):
        counts = rows[1] if starts is None else np.diff(starts)
        _check_entries(table, lengths, counts, pages, before)
    return Paging(table, lengths, starts)


def _known(*arrays: Any) -> bool:
    return all(isinstance(x, np.ndarray) for x in arrays)


def _read_starts(starts: Any, batch: int, tokens: int) -> Any:
    starts = as_positions(starts, "query_starts", low=0, high=tokens)
    if starts.shape != (batch + 1,):
        raise ValueError(
            f"query_starts must have shape [B + 1] = ({batch + 1},), got {starts.shape}; "
            "give 0, then the running total of each sequence's queries"
        )
    if _known(starts) and (np.diff(starts) < 0).any():
        raise ValueError(
            f"query_starts must not decrease, got {starts}; repeat the last for unused sequences"
        )
    return starts


def _check_entries(
    table: Any, lengths: Any, counts: Any, pages: tuple[int, ...], before: int | None
) -> None:
    if not all(isinstance(n, int | np.ndarray) for n in (counts, *pages)):  # They are symbolic.
        return
    pool, page = pages
    first = 0 * lengths if before is None else lengths.astype(np.int64) - counts - before
    edges = np.arange(table.shape[1]) * page
    seen = (first[:, None] < edges + page) & (edges < (lengths * (counts > 0))[:, None])
    if len(wrong := np.argwhere(seen & ((table < 0) | (table >= pool)))):
        b, i = wrong[0]
        raise ValueError(
            f"page_table must name one of the pool's {pool} pages wherever a query looks, got "
            f"{table[b, i]} at [{b}, {i}]; give that sequence a page, or shorten its length"
        )


def key_ranges(
    paging: Paging, rows: tuple[int, ...], room: int, window: Window
) -> tuple[Array | None, Array, Array]:
    """Returns the query starts, sorted and in bounds, and each query's first key and its end.

    Within a sequence, neither bound ever decreases. Padding has the empty range from 0 to 0.
    """

    def ranges(position: Array, length: Array) -> tuple[Array, Array]:
        (before, after), length = window, jnp.minimum(length, room)
        start = jnp.zeros_like(position) if before is None else position - before
        end = jnp.full_like(position, room) if after is None else position + after + 1
        return jnp.clip(start, 0, length), jnp.clip(end, 0, length)

    lengths = clamp_positions(paging.lengths, 0, FARTHEST)
    if paging.starts is None:
        behind = rows[1] - jnp.arange(rows[1], dtype=jnp.int32)
        return None, *ranges(lengths[:, None] - behind, lengths[:, None])

    def packed(lengths: Array, starts: Array) -> tuple[Array, Array, Array]:
        starts = running_max(clamp_positions(starts, 0, FARTHEST))
        # Padding lies before the first sequence or after the last, and has a length of 0.
        passed, row = edges_passed(starts, rows[0]), jnp.arange(rows[0], dtype=jnp.int32)
        length, stop = (jnp.pad(x, 1)[passed] for x in (lengths, starts[1:]))
        return lax.min(starts, jnp.int32(rows[0])), *ranges(length - (stop - row), length)

    whole = Signature(((None,),) * 2, ((None,),) * 3)
    starts, start, end = with_inferred_shardings(packed, whole, (lengths, paging.starts))
    return starts, start, end
