"""The canonical call that every reduction becomes, and its implementations.

The operands are `x`, and an optional mask `where` of the same rank. The options are the
`reduction`, the sorted `axes`, `propagate_nan`, the result's `dtype`, and an optional
`index_dtype`. The outputs, (values,) or (values, indices), lack the reduced axes. The hint
`insisted` means that the caller requested the CPU kernel, which then runs even if that materializes
`x`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core import dispatch
from jaxops.core.arguments import accumulation_dtype, static_flag
from jaxops.core.backends import Implementation, Passes
from jaxops.core.op import Layout, Op
from jaxops.core.symbolic import any_symbolic
from jaxops.core.tracing import compiled_inline
from jaxops.numerics.moments import masked
from jaxops.numerics.reductions import Reduction
from jaxops.ops.reductions import derivatives
from jaxops.ops.reductions.arguments import DType, Slices, at_rank, axis_labels
from jaxops.reference import reductions as reference
from jaxops.xla import reductions as xla


def _layout(x: Array, axes: tuple[int, ...], index_dtype: Any = None) -> Layout:
    labels, kept = axis_labels(x.ndim, axes)
    return {"x": labels, "where": labels}, (kept,) * (1 if index_dtype is None else 2)


def _pallas() -> Passes[Any]:
    from pallas_kernels import reductions as kernels

    return Passes(
        kernels.Call,
        kernels.forward,
        unsupported_reason=kernels.unsupported_reason,
        slower_reason=kernels.slower_reason,
    )


def _llvm() -> Passes[Any]:
    from jaxops.llvm import reductions

    return reductions.PASSES


_OP = Op(
    reference.reduce,
    _layout,
    {"pallas": _pallas, "llvm": _llvm, "xla": xla.PASSES},
    hints=frozenset({"insisted"}),
)


def reduce(
    x: Array,
    where: Array | None,
    *,
    name: str,
    reduction: Reduction,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: DType,
    implementation: Implementation | None,
    index_dtype: DType | None = None,
    propagate_nan: bool = True,
) -> Sequence[Array]:
    """Returns (values,), or (values, indices) if there is an `index_dtype`."""
    where = at_rank(where, x.ndim)
    if jnp.issubdtype(x.dtype, jnp.complexfloating) and reduction.order is not None:
        x = jnp.abs(masked(x, where))
    if reduction.picks:
        x = x.astype(dtype)  # The largest magnitude of integers is a floating-point norm too.
    has_rule = jnp.issubdtype(x.dtype, jnp.inexact) and derivatives.has_rule(reduction)
    small = not any_symbolic([x]) and x.size < 2**31
    position_dtype = jnp.dtype(jnp.int32 if small else jax.dtypes.result_type(int))
    options: dict[str, Any] = {"reduction": reduction, "axes": axes, "propagate_nan": propagate_nan}

    def run(x: Array, where: Array | None = None) -> Sequence[Array]:
        return dispatch.run(
            _OP,
            name,
            {"x": x, "where": where},
            implementation,
            # A norm's derivative divides by the norm, and needs its unrounded value.
            dtype=accumulation_dtype(dtype) if has_rule and not reduction.picks else dtype,
            index_dtype=None if index_dtype is None else position_dtype,
            insisted=implementation == "llvm",
            **options,
        )

    values, *indices = (
        derivatives.with_derivative(run, x, where, **options) if has_rule else run(x, where)
    )
    # In an unsigned dtype, -1 wraps round to the largest value.
    outputs = [values.astype(dtype), *(i.astype(index_dtype) for i in indices)]
    return [jnp.expand_dims(y, axes) if keepdims else y for y in outputs]


_compiled_reduce = compiled_inline(reduce)


def reduce_slices(slices: Slices, *, keepdims: bool, **options: Any) -> Sequence[Array]:
    """Calls `reduce`, compiled, on checked arguments."""
    x, where, axes = slices
    keepdims = static_flag(keepdims, "keepdims")
    return _compiled_reduce(x, where, axes=axes, keepdims=keepdims, **options)
