"""The one form that every reduction takes, and its implementations.

The operands are `x` and a mask of the same rank or None. The options are `combine`, the sorted
`axes`, `with_index`, `propagate_nan`, `dtype`, `index_dtype` and, for the general norm, `order`.
The outputs, (values,) or (values, indices), lack the reduced axes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core import dispatch, sharding
from jaxops.core.arguments import accumulation_dtype, has_symbolic_shape
from jaxops.core.extremes import PICKS_LARGEST
from jaxops.core.moments import masked
from jaxops.core.preference import Implementation, preferred_implementation
from jaxops.core.tracing import compiled
from jaxops.ops.reductions import derivatives
from jaxops.ops.reductions.arguments import DType, Slices, at_rank, axis_labels
from jaxops.reference import reductions as reference
from jaxops.xla import reductions as xla


def _signature(
    x: Array, where: Array | None, *, axes: tuple[int, ...], with_index: bool, **_: Any
) -> sharding.Signature:
    labels, kept = axis_labels(x.ndim, axes)
    return sharding.Signature((labels, labels), (kept,) * (1 + with_index))


# Where the formula is as fast as anything, XLA may fuse it with its neighbours and shard it.
_FORMULA = dispatch.Op(reference.reduce, reference.reduce, _signature, "pallas_kernels.reductions")
_TUNED = dataclasses.replace(
    _FORMULA, xla=dispatch.Kernel(functools.partial(xla.forward, formula=reference.reduce))
)
_WOULD_GATHER = "a reduced axis may be sharded, and a kernel would gather it"


def reduce(
    x: Array,
    where: Array | None,
    *,
    name: str,
    combine: str,
    axes: tuple[int, ...],
    keepdims: bool,
    dtype: DType,
    implementation: Implementation | None,
    index_dtype: DType | None = None,
    propagate_nan: bool = True,
    order: float | None = None,
) -> Sequence[Array]:
    """Returns (values,), or (values, indices) if there is an `index_dtype`."""
    where = at_rank(where, x.ndim)
    if jnp.issubdtype(x.dtype, jnp.complexfloating) and combine.startswith(("abs", "norm")):
        x = jnp.abs(masked(x, where))
    if combine in PICKS_LARGEST:
        x = x.astype(dtype)  # The largest magnitude of integers is a floating-point norm too.
    has_rule = jnp.issubdtype(x.dtype, jnp.inexact) and combine in derivatives.HAVE_RULES
    symbolic = has_symbolic_shape(x)
    small = not symbolic and x.size < 2**31
    options: dict[str, Any] = {
        "combine": combine,
        "axes": axes,
        "with_index": index_dtype is not None,
        "propagate_nan": propagate_nan,
        # A norm's derivative divides by it, and needs it before it is rounded.
        "dtype": accumulation_dtype(dtype) if has_rule and combine not in PICKS_LARGEST else dtype,
        "index_dtype": jnp.dtype(jnp.int32 if small else jax.dtypes.result_type(int)),
        **({} if order is None else {"order": order}),
    }

    op = _TUNED if not symbolic and xla.improves_on_formula(x, where, **options) else _FORMULA
    if _may_split(x, axes) and index_dtype is None:
        asked_for_kernel = (implementation or preferred_implementation()) == "pallas"
        op = _FORMULA if asked_for_kernel else _FORMULA.without_kernels(_WOULD_GATHER)
    operand = lax.stop_gradient(x) if has_rule else x
    values, *indices = dispatch.run(op, name, (operand, where), implementation, **options)
    if has_rule:
        values = derivatives.with_derivative(x, where, values, *indices, **options)
    # In an unsigned type, -1 wraps round to the largest value.
    outputs = [values.astype(dtype), *(i.astype(index_dtype) for i in indices)]
    return [jnp.expand_dims(y, axes) if keepdims else y for y in outputs]


compiled_reduce = compiled(reduce)


def reduce_slices(slices: Slices, *, keepdims: bool, **options: Any) -> Sequence[Array]:
    """Calls `reduce`, compiled, on checked arguments."""
    x, where, axes = slices
    return compiled_reduce(x, where, axes=axes, keepdims=bool(keepdims), **options)


def _may_split(x: Array, axes: tuple[int, ...]) -> bool:
    """Tells whether one slice of `x` might lie on several devices."""
    spec = jax.typeof(x).sharding.spec
    return any(spec[a] is not None for a in axes) or sharding.may_be_auto_sharded([x])
