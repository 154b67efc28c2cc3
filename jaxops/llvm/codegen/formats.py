"""How each dtype lies in memory. Floats are computed in float32, and other types as they are."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.values import Value, minimum, where

_FLOAT8 = [
    f"float8_{name}"
    for name in ("e4m3fn", "e5m2", "e4m3", "e3m4", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz")
]
_NARROW_FLOATS = frozenset({"bfloat16", "float16", *_FLOAT8})


def is_supported(dtype: Any) -> bool:
    """Tells whether a kernel can load and store `dtype`."""
    return dtype.name in {"float32", *_NARROW_FLOATS} or dtype.kind in "biu"


@functools.cache
def stored_type(dtype: Any) -> np.dtype[Any]:
    """Returns the type of the bits in memory."""
    as_bits = dtype.name in _NARROW_FLOATS or dtype.kind == "b"
    return np.dtype(f"uint{8 * dtype.itemsize}") if as_bits else dtype


def decode(bits: Value, dtype: Any) -> Value:
    """Returns the numbers that stored bits stand for."""
    if bits.dtype == dtype or dtype.kind == "b":
        return bits.astype(dtype)
    if dtype == jnp.bfloat16:
        return (bits.astype("uint32") << 16).view("float32")
    if _converts_float16() and dtype.name in ("float16", "float8_e5m2"):  # They share an exponent.
        half = bits.astype("uint16") << 16 - 8 * dtype.itemsize
        return half.view("float16").astype("float32")
    if _converts_float16() and dtype.name == "float8_e4m3fn":
        # Adding to the magnitude carries into the exponent's top bit only from the code of NaN.
        shifted = bits.astype("int8").astype("int16") << 7
        half = shifted & ~0x4000 | (shifted + 0x80 ^ shifted) & 0x4000
        return half.view("float16").astype("float32") * 2.0**8
    return _decode_by_integers(bits.astype("int32"), _layout(dtype))


def encode(x: Value, dtype: Any) -> Value:
    """Returns the bits to store. Floats round to nearest even, and float8 saturates."""
    stored = stored_type(dtype)
    if stored == dtype or dtype.kind == "b":
        return x.astype(dtype).astype(stored)
    if dtype == jnp.bfloat16:
        bits = x.view("uint32")
        return where(x != x, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype(stored)
    if dtype == np.float16 and _converts_float16():
        return x.astype("float16").view(stored)
    return _encode_by_integers(x, _layout(dtype)).astype(stored)


def _converts_float16() -> bool:
    cpu = ir.current().cpu
    return cpu.has("f16c") or cpu.has("neon")


class _Layout(NamedTuple):
    """A narrow float's fields. The last three are codes without a sign."""

    sign: int
    digits: int
    bias: int
    largest: int
    infinity: int | None
    nan: int


@functools.cache
def _layout(dtype: Any) -> _Layout:
    info, stored = jnp.finfo(dtype), stored_type(dtype)
    largest, infinity, nan = np.array([info.max, np.inf, np.nan], np.float32).astype(dtype)
    sign = 1 << info.bits - 1
    codes = [int(x.view(stored)) for x in (largest, infinity, nan)]
    return _Layout(
        sign,
        int(info.nmant),
        1 - int(info.minexp),
        codes[0],
        codes[1] if np.isinf(infinity) else None,
        codes[2],
    )


def _decode_by_integers(code: Value, layout: _Layout) -> Value:
    sign, digits, bias, largest, infinity, nan = layout
    magnitude = code & sign - 1
    normal = ((magnitude << 23 - digits) + (127 - bias << 23)).view("float32")
    subnormal = magnitude.astype("float32") * 2.0 ** (1 - bias - digits)
    x = where(magnitude < 1 << digits, subnormal, normal)
    x = where((magnitude > largest) | (code == nan), np.nan, x)
    if infinity is not None:
        x = where(magnitude == infinity, np.inf, x)
    return where(code >= sign, -x, x)


def _encode_by_integers(x: Value, layout: _Layout) -> Value:
    sign, digits, bias, largest, infinity, nan = layout
    magnitude, dropped = abs(x), 23 - digits
    bits = magnitude.view("int32")
    rounded = bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1) >> dropped
    # Adding 2**23 rounds to an integer, which is left in the low bits.
    subnormal = (magnitude * 2.0 ** (bias - 1 + digits) + 2.0**23).view("int32") & sign - 1
    code = where(magnitude < 2.0 ** (1 - bias), subnormal, rounded - (127 - bias << digits))
    code = minimum(code, largest if sign == 0x80 or infinity is None else infinity)
    negative = x.view("int32") < 0
    if nan == sign:  # The type has no negative zero: that code is its NaN.
        negative &= code != 0
    return where(x != x, nan, where(negative, code | sign, code))
