"""Kaldi's `a += b`, on arrays and on strided views of flat buffers."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core.arguments import accumulation_dtype, as_array
from jaxops.core.explain import record
from jaxops.core.foreign import accepts_foreign
from jaxops.core.preference import preferred_implementation
from jaxops.core.sharding import Signature, with_inferred_shardings
from jaxops.core.tracing import compiled
from jaxops.ports import _views
from jaxops.ports._views import Axis, Joint, Pattern

__all__ = [
    "Pattern",
    "plus_eq",
    "plus_eq_ref",
    "plus_eq_strided",
    "scalar_plus_eq_scalar",
    "stvector_plus_eq_scalar",
    "stvector_plus_eq_stvector",
]

# The variants in order of preference, each with its condition on the simplified axes, as text and
# as a predicate.
_FORMS: Mapping[str, tuple[str, Callable[[tuple[Axis, ...]], bool]]] = {
    "scalar_plus_eq_scalar": ("two scalars", lambda axes: not axes),
    "stvector_plus_eq_stvector": (
        "two vectors that run the same way",
        lambda axes: len(axes) == 1 and axes[0].target > 0 and axes[0].source > 0,
    ),
    "stvector_plus_eq_scalar": (
        "a vector and a scalar",
        lambda axes: len(axes) == 1 and axes[0].target > 0 and axes[0].source == 0,
    ),
    "plus_eq_ref": ("nothing", lambda _: True),
}


@accepts_foreign
def plus_eq(a: ArrayLike, b: ArrayLike) -> Array:
    """Returns `a` after `a[i] += b[i]` for every index i of their joint shape.

    Shapes align on the right. An axis of size 1 in `b` is broadcast, and an axis of size 1 in `a`
    is summed over, in at least float32 for floating-point dtypes. The result has the shape and
    dtype of `a`.

    Args:
        a: a numeric array.
        b: an array of the same dtype, or a Python scalar.

    Example:
        >>> jaxops.plus_eq(jnp.array([[0], [100]]), jnp.array([1, 2, 3])).tolist()
        [[6], [106]]
    """
    a = _as_numbers(a, "a")
    b = _as_like(b, "b", a, "a")
    _check_joint_shape(a.shape, b.shape, "a and b")
    return _plus_eq(a, b)


@compiled
def _plus_eq(a: Array, b: Array) -> Array:
    summed = [k for k in range(-b.ndim, 0) if k < -a.ndim or a.shape[k] == 1]
    total = b.astype(_sum_dtype(a)).sum(summed, dtype=_sum_dtype(a), keepdims=True)
    return (a + total.reshape(total.shape[max(b.ndim - a.ndim, 0) :])).astype(a.dtype)


@accepts_foreign
def plus_eq_strided(
    buffer: ArrayLike, target: Pattern, source: Pattern, *, source_buffer: ArrayLike | None = None
) -> Array:
    """Returns `buffer` after `target += source`, by the rule of `plus_eq`.

    The two patterns are simplified together: axes of size 1 are dropped, axes that are contiguous
    in both are merged, and the target's strides are made positive. The call then runs the first of
    `scalar_plus_eq_scalar`, `stvector_plus_eq_stvector`, `stvector_plus_eq_scalar` and
    `plus_eq_ref` that supports the simplified patterns, and `jaxops.explain` reports which. If
    `jit` donates the buffer, it is updated in place.

    Args:
        buffer: a flat array of numbers.
        target: a view of `buffer` in which no two elements have one address.
        source: a view of `source_buffer`, or else of `buffer` that shares no address with `target`.
        source_buffer: a flat array of the dtype of `buffer`.

    Example:
        >>> from jaxops.ports.kaldi import Pattern, plus_eq_strided
        >>> even, odd = Pattern(0, (3,), (2,)), Pattern(1, (3,), (2,))
        >>> plus_eq_strided(jnp.arange(6), even, odd).tolist()
        [1, 1, 5, 3, 9, 5]
    """
    return _strided(None, buffer, target, source, source_buffer)


@accepts_foreign
def scalar_plus_eq_scalar(
    buffer: ArrayLike, target: Pattern, source: Pattern, *, source_buffer: ArrayLike | None = None
) -> Array:
    """Runs `plus_eq_strided` for two views of one element each. Other views raise an error."""
    return _strided("scalar_plus_eq_scalar", buffer, target, source, source_buffer)


@accepts_foreign
def stvector_plus_eq_stvector(
    buffer: ArrayLike, target: Pattern, source: Pattern, *, source_buffer: ArrayLike | None = None
) -> Array:
    """Runs `plus_eq_strided` for views that simplify to vectors with strides of the same sign.

    Other views raise an error.
    """
    return _strided("stvector_plus_eq_stvector", buffer, target, source, source_buffer)


@accepts_foreign
def stvector_plus_eq_scalar(
    buffer: ArrayLike, target: Pattern, source: Pattern, *, source_buffer: ArrayLike | None = None
) -> Array:
    """Runs `plus_eq_strided` for views that simplify to a vector and a scalar.

    Other views raise an error.
    """
    return _strided("stvector_plus_eq_scalar", buffer, target, source, source_buffer)


@accepts_foreign
def plus_eq_ref(
    buffer: ArrayLike, target: Pattern, source: Pattern, *, source_buffer: ArrayLike | None = None
) -> Array:
    """Runs `plus_eq_strided` in its general form, which gathers a view of several axes."""
    return _strided("plus_eq_ref", buffer, target, source, source_buffer)


def _strided(
    form: str | None, buffer: Any, target: Pattern, source: Pattern, source_buffer: Any
) -> Array:
    buffer = _as_numbers(buffer, "buffer")
    if source_buffer is not None:
        source_buffer = _as_like(source_buffer, "source_buffer", buffer, "buffer")
    for name, x in (("buffer", buffer), ("source_buffer", source_buffer)):
        if x is not None and x.ndim != 1:
            raise ValueError(f"{name} must be flat, got shape {x.shape}; pass {name}.ravel()")
    _views.check_inside(target, "target", len(buffer))
    _views.check_inside(source, "source", len(buffer if source_buffer is None else source_buffer))
    _check_joint_shape(tuple(target.shape), tuple(source.shape), "target and source")
    if _views.overlaps_itself(target):
        raise ValueError(
            f"target overlaps itself: two elements of {target} have one address; "
            "to sum over an axis, give it size 1 in target"
        )
    if source_buffer is None and _views.overlap(target, source):
        raise ValueError(
            f"target and source overlap: {target} and {source} share an address; "
            "to read the old values, pass a copy of the buffer as source_buffer"
        )
    joint = _views.reduce_jointly(target, source)
    form = _choose(form, joint.axes)
    if 0 in (*target.shape, *source.shape):
        return buffer
    return _update(buffer, source_buffer, joint=joint, general=form == "plus_eq_ref")


def _choose(named: str | None, axes: tuple[Axis, ...]) -> str:
    """Returns the form to run, and tells `explain` why."""
    if named is None and preferred_implementation() == "reference":
        named = "plus_eq_ref"
    sizes, *strides = zip(*axes, strict=True) if axes else ((), (), ())
    found = f"the views reduce to shape {sizes} with strides {strides[0]} and {strides[1]}"
    passed_over = {}
    for form, (needs, accepts) in _FORMS.items():
        if named not in (None, form):
            passed_over[form] = f"{named!r} was asked for"
        elif accepts(axes):
            break
        elif named is None:
            passed_over[form] = f"it needs {needs}, and {found}"
        else:
            raise ValueError(f"{form} needs {needs}, and {found}; call plus_eq_strided")
    record("plus_eq_strided", form, passed_over)
    return form


@compiled
def _update(buffer: Array, source_buffer: Array | None, *, joint: Joint, general: bool) -> Array:
    """A view may cross any shard, so the compiler chooses the shardings inside."""
    arrays = [buffer] if source_buffer is None else [buffer, source_buffer]
    signature = Signature((("buffer",), (None,))[: len(arrays)], (("buffer",),))
    function = functools.partial(_add_view, joint, general)
    return with_inferred_shardings(lambda *xs: [function(*xs)], signature, arrays)[0]


def _add_view(
    joint: Joint, general: bool, buffer: Array, source_buffer: Array | None = None
) -> Array:
    """Adds the source to the target. In the special forms each has at most one axis."""
    written = [axis for axis in joint.axes if axis.target]
    read = [axis for axis in joint.axes if axis.source]
    target = Pattern(joint.target_offset, [a.size for a in written], [a.target for a in written])
    source = Pattern(joint.source_offset, [a.size for a in read], [a.source for a in read])
    values = _views.read(buffer if source_buffer is None else source_buffer, source)
    if general:
        values = _fit_to_target(values, joint.axes)
    if source_buffer is None:
        # Finish reading before writing, or XLA protects the source by copying the whole buffer.
        values = lax.optimization_barrier(values)
    return _views.add_into(buffer, target, values)


def _fit_to_target(values: Array, axes: tuple[Axis, ...]) -> Array:
    """Sums the source over the axes that the target lacks; gives size 1 to those that it lacks."""
    values = values.reshape([axis.size if axis.source else 1 for axis in axes])
    summed = [k for k, axis in enumerate(axes) if not axis.target]
    repeats = math.prod(axis.size for axis in axes if not axis.target and not axis.source)
    total = values.sum(summed, dtype=_sum_dtype(values))
    return total * np.asarray(repeats).astype(total.dtype)


def _sum_dtype(x: Array) -> np.dtype[Any]:
    return accumulation_dtype(x.dtype) if jnp.issubdtype(x.dtype, jnp.inexact) else x.dtype


def _as_numbers(x: Any, name: str) -> Array:
    x = as_array(x, name)
    if not jnp.issubdtype(x.dtype, jnp.number):
        raise TypeError(f"{name} must hold numbers, got {x.dtype}; cast it with astype(jnp.int32)")
    return x


def _as_like(x: Any, name: str, other: Array, other_name: str) -> Array:
    x = _as_numbers(x, name)
    if (jnp.result_type(x, other) if x.weak_type else x.dtype) != other.dtype:
        raise TypeError(
            f"{name} must have the type of {other_name}, {other.dtype}, got {x.dtype}; "
            f"cast it with {name}.astype({other_name}.dtype)"
        )
    return x


def _check_joint_shape(a: tuple[int, ...], b: tuple[int, ...], names: str) -> None:
    if any(m != n and 1 not in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False)):
        raise ValueError(
            f"{names} must have shapes that broadcast, got {a} and {b}; "
            "aligned on the right, each axis must match or be 1 in either"
        )
