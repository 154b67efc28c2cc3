"""Exponentials and logarithms of float32 scalars and vectors. All of them keep NaN.

Like XLA's on a CPU, they treat subnormal numbers as zero. The bounds are relative errors, which
tests/llvm/test_elementary.py checks.
"""

import math
from collections.abc import Sequence

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.values import Value, clip, fma, intrinsic, maximum, where

# The first part has so few digits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# A float32 of this size has no fraction, so adding it rounds, and leaves the integer in low bits.
_ROUNDER = 1.5 * 2**23
# Fits of expm1(r) / r for |r| <= log(2) / 2, from the highest power down to the first.
_EXPM1_SHORT = (0.008290314, 0.041897932, 0.166676362, 0.499991495, 0.999999707)
_EXPM1_LONG = (1 / 5040, 1 / 720, 1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0)
# A fit of 2**f for 0 <= f < 1.
_EXP2 = (0.00186713103, 0.00901702829, 0.0557999146, 0.24016445, 0.693151312, 1.0)
# The series of 2 atanh(s) / s - 2 in s**2.
_ATANH = (2 / 9, 2 / 7, 2 / 5, 2 / 3)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = fma(x, result, coefficient)
    return result


def _reduced(x: Value) -> tuple[Value, Value]:
    """Returns r and 2**(n - 1), where x = n log(2) + r. Halving lets n reach 128."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER + 126)
    n = shifted - (_ROUNDER + 126)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return r, (shifted.view("int32") << 23).view("float32")


def exp(x: Value) -> Value:
    """Returns e**x within 3e-7, and 0 below -87."""
    return _exp_in_range(clip(x, -87.5, 89.5))


def _exp_in_range(x: Value) -> Value:
    r, half_scale = _reduced(x)
    return polynomial(r, [2 * c for c in (*_EXPM1_SHORT, 1)]) * half_scale


def softmax_exp(x: Value) -> Value:
    """Returns e**x for x <= 0, faster: within 3e-7 + 1e-7 |x|, 1 at 0, and 0 below -88."""
    if x.length != 16 or not ir.current().cpu.has("avx512dq"):
        # Reducing in base 2 saves a step. Its error grows with |x|, as that of x itself does.
        x = maximum(-87.5, x)
        shifted = fma(x, 1 / math.log(2), _ROUNDER + 126)
        fraction = fma(x, 1 / math.log(2), (_ROUNDER + 126) - shifted)
        series = [2 * c * math.log(2) ** (5 - i) for i, c in enumerate((*_EXPM1_SHORT, 1))]
        return polynomial(fraction, series) * (shifted.view("int32") << 23).view("float32")
    power = x * (1 / math.log(2))
    # One instruction takes the fraction above the floor, and one multiplies by 2**floor.
    fraction = _avx512("reduce", power, ("i32", "9"))
    return _avx512("scalef", polynomial(fraction, _EXP2), (power.type, power.name))


def _avx512(name: str, x: Value, second: tuple[str, str]) -> Value:
    unmasked = (x.type, "poison"), ("i16", "-1"), ("i32", "4")
    name = f"llvm.x86.avx512.mask.{name}.ps.512"
    return x.like(ir.call(name, x.type, (x.type, x.name), second, *unmasked))


def expm1(x: Value) -> Value:
    """Returns e**x - 1 within 3e-7."""
    r, half_scale = _reduced(clip(x, -80.0, 89.0))
    series = r * polynomial(r, _EXPM1_LONG)
    return where(abs(x) < 1e-30, x, 2 * fma(series, half_scale, half_scale - 0.5))


def tanh(x: Value) -> Value:
    """Returns tanh(x) within 4e-7, also near 0."""
    t = expm1(-2 * abs(x))
    return intrinsic("copysign", t / (t + 2), x)


def sigmoid(x: Value) -> Value:
    """Returns 1 / (1 + e**-x) within 4e-7, and 0 below -87."""
    small = exp(-abs(x))
    return where(x < 0, small, 1) / (1 + small)


def log(x: Value) -> Value:
    """Returns log(x) within 2e-7, and correctly rounded at the powers of 2."""
    lowest = 0x3F3504F3  # The bits of sqrt(1/2), so that x = 2**n (1 + f) with a small f.
    shifted = x.view("int32") - lowest
    n, f = (shifted >> 23).astype("float32"), ((shifted & 0x7FFFFF) + lowest).view("float32") - 1
    s = f / (2 + f)
    rest = s * (s * s * polynomial(s * s, _ATANH) - f)
    result = fma(n, _LN2_HIGH, f + fma(n, _LN2_LOW, rest))
    result = where(x < math.inf, where(x < 0, math.nan, result), x)
    return where(abs(x) < 2.0**-126, -math.inf, result)


def log1p(x: Value) -> Value:
    """Returns log(1 + x) within 4e-7. The quotient undoes the rounding of 1 + x."""
    u = 1 + x
    return where((u == 1) | (x == math.inf), x, log(u) * (x / (u - 1)))
