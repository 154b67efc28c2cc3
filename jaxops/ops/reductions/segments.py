"""Reductions of the rows that share an id."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import (
    as_positions,
    read_enum,
    static_flag,
    static_int,
)
from jaxops.core.backends import Implementation, Passes
from jaxops.core.casts import saturate
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.enums import ReduceTensorIndices, ReduceTensorOp
from jaxops.numerics import reductions
from jaxops.ops.reductions.arguments import axis_labels, read_slices
from jaxops.ops.reductions.extremes import ValuesAndIndices
from jaxops.ops.reductions.reduce_tensor import REDUCTIONS, read_index_dtype, value_dtype
from jaxops.reference.reductions import segments as reference


def _layout(x: Array, indexed: bool) -> Layout:
    labels, _ = axis_labels(x.ndim, (0,))
    return {"x": labels, "ids": (None,)}, [labels] * (1 + indexed)


def _llvm() -> Passes[Any]:
    from jaxops.llvm import segments

    return segments.PASSES


_OP = Op(reference.reduce, _layout, {"llvm": _llvm})


@accepts_foreign
def segment_reduce(
    x: ArrayLike,
    segment_ids: ArrayLike,
    op: ReduceTensorOp | int | str,
    *,
    num_segments: int,
    indices: ReduceTensorIndices | int | str = "no_indices",
    indices_are_sorted: bool = False,
    implementation: Implementation | None = None,
) -> Array | ValuesAndIndices:
    """Reduces the rows of `x` that share an id, with the ops and dtypes of `reduce_tensor`.

    An empty segment returns the op's identity, or 0 for AVG, and index -1. Sums accumulate in
    float64, so their error does not grow with the number of rows.

    Args:
        x: `[rows, ...]`.
        segment_ids: integers `[rows]`. A row whose id is out of range has no effect.
        op: any op of `reduce_tensor`.
        num_segments: the length of the result.
        indices: "flattened_indices" also returns the selected row of `x`, the first in a tie.
        indices_are_sorted: promises that the ids are non-decreasing, which may be faster.
        implementation: the back end to use; by default the fastest that supports the call.

    Example:
        >>> x, ids = jnp.array([1.0, 3.0, 8.0, jnp.nan]), [0, 0, 2, -1]
        >>> jaxops.segment_reduce(x, ids, "avg", num_segments=3).tolist()
        [2.0, 0.0, 8.0]
    """
    op = read_enum(ReduceTensorOp, op, "op")
    needs_order = REDUCTIONS[op] in (reductions.MIN, reductions.MAX)
    slices, ids = (
        read_slices(op.name, x, None, None, real=needs_order),
        as_positions(segment_ids, "segment_ids"),
    )
    if ids.ndim != 1 or ids.shape != slices.x.shape[:1]:
        raise ValueError(
            f"segment_ids must have one id for each row of x, got shapes {ids.shape} and "
            f"{slices.x.shape}"
        )
    if not 0 <= (count := static_int(num_segments, "num_segments")) < 2**31:
        raise ValueError(f"num_segments must be between 0 and {2**31 - 1}, got {count}")
    values, *at = _segment_reduce(
        slices.x,
        ids,
        reduction=REDUCTIONS[op],
        count=count,
        in_order=static_flag(indices_are_sorted, "indices_are_sorted"),
        indexed=read_index_dtype(op, indices, None, slices._replace(axes=(0,))) is not None,
        implementation=implementation,
    )
    return ValuesAndIndices(values, *at) if at else values


@compiled
def _segment_reduce(
    x: Array,
    ids: Array,
    *,
    reduction: reductions.Reduction,
    count: int,
    in_order: bool,
    indexed: bool,
    implementation: Implementation | None,
) -> Sequence[Array]:
    values, *at = dispatch.run(
        _OP,
        "segment_reduce",
        {"x": x, "ids": saturate(ids, jnp.int32)},
        implementation,
        reduction=reduction,
        count=count,
        dtype=value_dtype(reduction, x.dtype),
        in_order=in_order,
        indexed=indexed,
    )
    return [values, *(i.astype(jax.dtypes.result_type(int)) for i in at)]
