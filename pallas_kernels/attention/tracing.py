"""Runs a user's function of scalars inside a kernel, on a whole tile of pairs at once.

Each value is as small as it can be: a scalar, a vector along one axis of the tile, or a tile. Every
floating-point number is float32.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from pallas_kernels.attention import indexed, registers
from pallas_kernels.attention.engine import Ref
from pallas_kernels.attention.registers import COLUMNS, ROWS
from pallas_kernels.attention.softmax import LOG2_E, capping_tanh

TILE_AXES = (ROWS, COLUMNS)


class Value(NamedTuple):
    """A number for each pair, which varies along the tile's `axes`."""

    data: Any
    axes: tuple[int, ...] = ()


class _Part(NamedTuple):
    """What is left of an array after some of its indices. It is flat in memory."""

    ref: Ref
    offset: Value
    strides: tuple[int, ...]


def _rounded_down(x: Array) -> Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


def _sign(x: Array) -> Array:
    return jnp.where(x > 0, 1, jnp.where(x < 0, -1 if x.dtype.kind != "u" else 0, x))


def _select(which: Array, *cases: Array) -> Array:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = jnp.where(which if which.dtype == bool else which == i, case, result)
    return result


def _power(x: Array, y: int) -> Array:
    product = functools.reduce(jnp.multiply, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / product if y < 0 else product


# By the primitive's name. Each takes operands of one shape, and scalars.
_RULES: dict[str, Callable[..., Array]] = {
    **{
        name: getattr(lax, name)
        for name in (
            *("abs", "add", "div", "max", "min", "mul", "neg", "rem", "sub"),
            *("eq", "ge", "gt", "le", "lt", "ne"),
            *("cos", "erf", "exp", "exp2", "log", "rsqrt", "sin", "sqrt"),
            *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
        )
    },
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "not", "or", "xor")},
    **dict.fromkeys(("copy", "copy_p", "stop_gradient", "pvary"), lambda x: x),
    "add_any": lax.add,
    "ceil": lambda x: -_rounded_down(-x),
    "clamp": lambda low, x, high: lax.min(lax.max(x, low), high),
    "expm1": lambda x: jnp.where(abs(x) < 0.01, x * (1 + x * (0.5 + x / 6)), lax.exp(x) - 1),
    "floor": _rounded_down,
    "is_finite": lambda x: abs(x) < jnp.inf,
    "log1p": lambda x: jnp.where(abs(x) < 0.01, x * (1 + x * (x / 3 - 0.5)), lax.log(1 + x)),
    "logistic": lambda x: 1 / (1 + lax.exp2(x * -LOG2_E)),
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "select_n": _select,
    "sign": _sign,
    "square": lambda x: x * x,
    "tanh": lambda x: capping_tanh(x, math.inf),
}
_INDEXING = ("dynamic_slice", "slice", "squeeze")
_CALLS = ("custom_jvp_call", "custom_vjp_call", "jit")
# They leave an integer of any width as it is, or give a boolean.
_WIDTH_BLIND = ("eq", "ge", "gt", "le", "lt", "ne", "max", "min", "select_n", *_INDEXING, *_CALLS)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        if eqn.primitive.name in _CALLS:
            yield from _equations(_body(eqn))


def _body(eqn: Any) -> Any:
    closed = eqn.params.get("call_jaxpr", eqn.params.get("jaxpr"))
    return getattr(closed, "jaxpr", closed)


def unsupported_reason(jaxpr: Any) -> str | None:
    """Returns what a function does that a kernel cannot, or None."""
    if any(x.aval.size > np.iinfo(np.int32).max for x in jaxpr.constvars):
        return "indexes an array of 2**31 elements or more, and the kernels' offsets are int32"
    for eqn in _equations(jaxpr):
        name, result = eqn.primitive.name, eqn.outvars[0].aval
        atoms = [*eqn.invars, *eqn.outvars]
        if name == "pow" and not (isinstance(base := eqn.invars[0], Literal) and base.val > 0):
            return "takes a power whose base is no positive constant"
        if name not in (*_RULES, *_INDEXING, *_CALLS, "convert_element_type", "integer_pow", "pow"):
            return f"uses {name}" + "; index an array as array[i, j]" * (name == "gather")
        if name in _CALLS and _body(eqn).constvars:
            return f"calls {eqn.params.get('name')}, which closes over an array"
        if name not in _INDEXING and any(x.aval.shape for x in atoms):
            return f"applies {name} to more than a scalar"
        for dtype in (x.aval.dtype for x in atoms):
            if _carrier(dtype) is None:
                return f"computes in {dtype}"
        narrow = jnp.issubdtype(result.dtype, jnp.integer) and result.dtype.itemsize < 4
        if narrow and name not in _WIDTH_BLIND:
            return f"computes in {result.dtype}"
    return None


def needs_exact_math(jaxpr: Any) -> bool:
    """Tells whether the GPU's approximate functions could change a result by much."""

    def is_sensitive(eqn: Any) -> bool:
        inexact = [jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (*eqn.invars, *eqn.outvars)]
        # A bucket's edge may lie exactly on a logarithm, and an angle may be large.
        to_integer = eqn.primitive.name == "convert_element_type" and inexact == [True, False]
        return to_integer or eqn.primitive.name in ("floor", "ceil", "sin", "cos")

    return any(map(is_sensitive, _equations(jaxpr)))


def _carrier(dtype: Any) -> Any:
    """Returns the type that stands for `dtype` in a kernel, if one can."""
    if dtype in (bool, np.uint32):
        return np.dtype(dtype)
    for kind, carrier in ((jnp.floating, np.float32), (jnp.integer, np.int32)):
        if jnp.issubdtype(dtype, kind) and dtype.itemsize <= 4:
            return np.dtype(carrier)
    return None


def stored(x: Array, batch_axes: int) -> Array:
    """Lays out an array that a function closes over, for `run`."""
    dtype = np.int32 if x.dtype == bool else _carrier(x.dtype)
    return x.astype(dtype).reshape(*x.shape[:batch_axes], -1)


def run(jaxpr: Any, arrays: Sequence[Ref], arguments: Sequence[Any], shape: Any) -> list[Array]:
    """Returns each result as a tile. An argument is a function that gives its `Value`."""
    tile = _Tile(shape)
    parts = [
        tile.loaded(_Part(ref, Value(np.int32(0)), _strides(x.aval.shape)), x.aval)
        for ref, x in zip(arrays, jaxpr.constvars, strict=True)
    ]
    used = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | set(map(id, jaxpr.outvars))
    values = [
        get() if id(x) in used else None for get, x in zip(arguments, jaxpr.invars, strict=True)
    ]
    return [tile.filled(result) for result in tile.evaluate(jaxpr, [*parts, *values])]


def _strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))


class _Tile(NamedTuple):
    shape: tuple[int, ...]

    def evaluate(self, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(x: Any) -> Any:
            dtype = x.aval.dtype
            if isinstance(x, Literal):
                return Value(np.asarray(x.val, dtype).astype(_carrier(dtype))[()])
            return values[x]

        for eqn in jaxpr.eqns:
            operands = [*map(read, eqn.invars)]
            if eqn.primitive.name in _CALLS:
                results = self.evaluate(_body(eqn), operands)
            elif eqn.primitive.name in _INDEXING:
                results = [self.loaded(self._indexed(eqn, *operands), eqn.outvars[0].aval)]
            else:
                results = [self.apply(self._rule(eqn), *operands)]
            values.update(zip(eqn.outvars, results, strict=True))
        return [*map(read, jaxpr.outvars)]

    def _rule(self, eqn: Any) -> Callable[..., Array]:
        name = eqn.primitive.name
        if name == "convert_element_type":
            dtype = _carrier(eqn.params["new_dtype"])
            if dtype.kind == "b":
                return lambda x: x if x.dtype == bool else x != 0
            one, zero = dtype.type(1), dtype.type(0)
            return lambda x: jnp.where(x, one, zero) if x.dtype == bool else jnp.asarray(x, dtype)
        if name == "integer_pow":
            return functools.partial(_power, y=eqn.params["y"])
        if name == "pow":
            return lambda base, y: lax.exp2(jnp.asarray(y, np.float32) * math.log2(base))
        return _RULES[name]

    def apply(self, function: Callable[..., Array], *operands: Value) -> Value:
        axes = tuple(sorted({axis for x in operands for axis in x.axes}))
        return Value(
            function(*(x.data if x.axes in ((), axes) else self.filled(x) for x in operands)), axes
        )

    def filled(self, x: Value) -> Array:
        if x.axes == TILE_AXES:
            return x.data
        if x.data.dtype == bool:  # Mosaic spreads no booleans.
            return self.filled(x._replace(data=jnp.where(x.data, 1, 0))) != 0
        if x.axes:
            return registers.spread(x.data, self.shape, *x.axes)
        return registers.filled(self.shape, x.data, x.data.dtype)

    def _indexed(self, eqn: Any, part: _Part, *starts: Value) -> _Part:
        name, shape = eqn.primitive.name, eqn.invars[0].aval.shape
        ref, offset, strides = part
        if name == "squeeze":
            kept = (n for i, n in enumerate(strides) if i not in eqn.params["dimensions"])
            return part._replace(strides=tuple(kept))
        if name == "slice":
            starts = tuple(Value(np.int32(i)) for i in eqn.params["start_indices"])
            steps = eqn.params["strides"] or (1,) * len(shape)
            part = part._replace(strides=tuple(map(int, np.multiply(strides, steps))))
        for start, size, taken, stride in zip(
            starts, shape, eqn.outvars[0].aval.shape, strides, strict=True
        ):
            # As in XLA, an index out of range is clamped.
            def step(i: Array, last: int = size - taken, stride: int = stride) -> Array:
                return jnp.minimum(jnp.maximum(i, 0), last).astype(jnp.int32) * stride

            if size > taken:
                offset = self.apply(jnp.add, offset, self.apply(step, start))
        return _Part(ref, offset, part.strides)

    def loaded(self, part: _Part, aval: Any) -> Any:
        """Reads a part that has no axes left."""
        if aval.shape:
            return part
        index, axes = part.offset
        data = indexed.gather(part.ref, index, axes[0]) if axes else part.ref[index]
        return Value(data != 0 if aval.dtype == bool else data, axes)
