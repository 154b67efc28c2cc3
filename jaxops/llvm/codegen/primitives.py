"""JAX's elementwise primitives on values, with XLA's results where C leaves them undefined."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxops.llvm.codegen import elementary, formats
from jaxops.llvm.codegen.values import (
    Value,
    constant,
    intrinsic,
    is_finite,
    maximum,
    minimum,
    where,
)


def rounded(x: Value, dtype: Any) -> Value:
    """Rounds a result that was computed in float32 to the digits of its own type."""
    return x if x.dtype == dtype else formats.decode(formats.encode(x, dtype), dtype)


def _convert(x: Value, new_dtype: Any, **_: Any) -> Value:
    if jnp.issubdtype(new_dtype, jnp.floating):
        return x.astype("float32")
    if x.dtype.kind != "f" or np.dtype(new_dtype).kind == "b":
        return x.astype(new_dtype)
    limits = np.iinfo(new_dtype)
    inside = where(x <= limits.min, limits.min, x.astype(new_dtype))
    return where(x != x, 0, where(x >= limits.max + 1, limits.max, inside))


def _safe_divisor(x: Value, y: Value) -> Value:
    overflows = (x == jnp.iinfo(x.dtype).min) & (y == -1) & (x.dtype.kind == "i")
    return where((y == 0) | overflows, 1, y)


def _divide(x: Value, y: Value) -> Value:
    return x / y if x.dtype.kind == "f" else where(y == 0, -1, x // _safe_divisor(x, y))


def _remainder(x: Value, y: Value) -> Value:
    return x % y if x.dtype.kind == "f" else where(y == 0, x, x % _safe_divisor(x, y))


def _shift(kind: str, shift: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    size, bits = x.dtype.itemsize, 8 * x.dtype.itemsize
    a, b = (value.astype(f"{kind}{size}") for value in (x, y))
    beyond = a >> bits - 1 if kind == "i" else 0
    return where(y.astype(f"u{size}") < bits, shift(a, b), beyond).astype(x.dtype)


def _keeping_nan(choose: Callable[[Value, Value], Value], x: Value, y: Value) -> Value:
    return where(x != x, x, choose(x, y))


_max, _min = (functools.partial(_keeping_nan, choose) for choose in (maximum, minimum))


def _select(which: Value, *cases: Value) -> Value:
    result = cases[0]
    for i, case in enumerate(cases[1:], 1):
        result = where(which if which.dtype == bool else which >= i, case, result)
    return result


def _integer_power(x: Value, y: int) -> Value:
    result = constant(1, x.dtype)
    for bit in f"{abs(y):b}":
        result = result * result * x if bit == "1" else result * result
    return 1 / result if y < 0 else result


def _round(x: Value, rounding_method: lax.RoundingMethod) -> Value:
    to_even = rounding_method == lax.RoundingMethod.TO_NEAREST_EVEN
    return intrinsic("rint" if to_even else "round", x)


def _without_parameters(rule: Callable[..., Value]) -> Callable[..., Value]:
    return lambda *operands, **_: rule(*operands)


_PLAIN: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "tanh")},
    **{
        name: functools.partial(intrinsic, name) for name in ("sqrt", "floor", "ceil", "sin", "cos")
    },
    **dict.fromkeys(("copy", "copy_p", "stop_gradient", "pvary"), lambda x: x),
    **dict.fromkeys(("broadcast_in_dim", "reshape"), lambda x: x),  # Of a scalar, to a scalar.
    "add_any": operator.add,
    "and": operator.and_,
    "clamp": lambda low, x, high: _min(_max(x, low), high),
    "div": _divide,
    "exp2": lambda x: elementary.exp(x * math.log(2)),
    "is_finite": is_finite,
    "logistic": elementary.sigmoid,
    "max": _max,
    "min": _min,
    "not": operator.invert,
    "one_minus_square": lambda x: (1 + x) * (1 - x),
    "or": operator.or_,
    "pow": lambda x, y: intrinsic("pow", x, y.astype("float32")),
    "rem": _remainder,
    "rsqrt": lambda x: 1 / intrinsic("sqrt", x),
    "select_n": _select,
    "shift_left": functools.partial(_shift, "u", operator.lshift),
    "shift_right_arithmetic": functools.partial(_shift, "i", operator.rshift),
    "shift_right_logical": functools.partial(_shift, "u", operator.rshift),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "square": lambda x: x * x,
}
# By the primitive's name. Each takes an equation's operands, and its parameters by name.
RULES: dict[str, Callable[..., Value]] = {
    **{name: _without_parameters(rule) for name, rule in _PLAIN.items()},
    "convert_element_type": _convert,
    "integer_pow": _integer_power,
    "round": _round,
}
