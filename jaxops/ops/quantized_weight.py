"""Weights of 8 or 4 bits, with a scale for each group of inputs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxops.core import arguments, sharding
from jaxops.core.backends import Implementation, Passes
from jaxops.core.casts import saturate
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.serialization import serializable
from jaxops.core.tracing import compiled
from jaxops.numerics import groups
from jaxops.reference import quantized_weight as reference

_GROUP_STEP = 16


def _layout(weight: Array) -> Layout:
    labels = (*(f"axis{i}" for i in range(weight.ndim - 1)), None)
    return {"weight": labels}, (labels, labels)


def _llvm() -> Passes[Any]:
    from jaxops.llvm import quantized_weight

    return quantized_weight.PASSES


_OP = Op(reference.quantize_weight, _layout, {"llvm": _llvm}, broadcasts=True)


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A weight `[..., O, I]` that equals `values * scale + offset`, with groups along `I`.

    It is a pytree. Make one with `quantize_weight` or `from_values`. Its leading axes and `O` can
    be mapped, scanned, sharded and indexed, leaf by leaf.

    Attributes:
        values: int8, or uint8 for unsigned numbers. With 8 bits it is `[..., O, I]`. With 4 it is
            `[..., O, ceil(I / 2)]`: byte j has input 2j in its low nibble, and 2j + 1 in its high
            nibble.
        scale: floats `[..., O, groups]`. A group is `I / groups` consecutive inputs.
        offset: shaped like `scale`, or None for 0.
        bits: 8 or 4. It is static.
        inputs: `I`. It is static.
    """

    values: Array
    scale: Array
    offset: Array | None
    bits: int = dataclasses.field(metadata={"static": True})
    inputs: int = dataclasses.field(metadata={"static": True})

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the dequantized weight, `[..., O, I]`."""
        return (*self.values.shape[:-1], self.inputs)

    @accepts_foreign
    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        """Returns the dequantized weight."""
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating-point type, got {dtype!r}; pass jnp.float32")
        return _dequantize(read_quantized(self), dtype=jax.dtypes.canonicalize_dtype(dtype))

    @staticmethod
    @accepts_foreign
    def from_values(
        values: ArrayLike, scale: ArrayLike, offset: ArrayLike | None = None, *, dtype: DTypeLike
    ) -> "QuantizedWeight":
        """Builds a weight from GGUF, GPTQ, AWQ, MLX or similar values, without requantizing.

        Args:
            values: integers `[..., O, I]`. Concrete ones outside the range of `dtype` raise, and
                traced ones are clamped.
            scale: `[..., O, groups]`. It keeps its floating-point dtype. The group size must be a
                multiple of 16, or `I`.
            offset: shaped like `scale`, and added after scaling. For a zero point it is
                `-zero * scale`.
            dtype: int8, int4, uint8 or uint4.

        Example:
            >>> weight = jaxops.QuantizedWeight.from_values([[-8, 7]], [[0.5]], dtype=jnp.int4)
            >>> weight.dequantize().tolist()
            [[-4.0, 3.5]]
        """
        dtype = _read_dtype(dtype, ("int8", "int4", "uint8", "uint4"))
        values, limits = arguments.as_integers(values, "values"), jnp.iinfo(dtype)
        if isinstance(values, np.ndarray) and values.size:
            low, high = int(values.min()), int(values.max())
            if low < limits.min or high > limits.max:
                raise ValueError(
                    f"values must lie between {limits.min} and {limits.max} for {dtype}, got "
                    f"{low} to {high}; pass an unsigned dtype for numbers that start at 0, and "
                    "unpack packed ones first"
                )
            values = values.astype(_byte(dtype))
        scale = arguments.as_floating(scale, "scale")
        offset = None if offset is None else arguments.as_floating(offset, "offset")
        _check_groups(values.shape, scale, offset, "")
        stored = _store(values, dtype=dtype)
        return QuantizedWeight(stored, scale, offset, limits.bits, values.shape[-1])


@accepts_foreign
def quantize_weight(
    weight: ArrayLike,
    dtype: DTypeLike,
    *,
    group_size: int | None = 32,
    implementation: Implementation | None = None,
) -> QuantizedWeight:
    """Quantizes a weight to 8 or 4 bits, for `linear`, `expert_linear` or `linear_cross_entropy`.

    For each group, it tries a few bfloat16 scales and keeps the one with the least squared error.
    The error is below that of GGUF's Q8_0 and Q4_0. A NaN or an infinity makes its group NaN.

    Args:
        weight: `[..., O, I]`. Transpose one that is stored as `[I, O]`.
        dtype: int8 or int4.
        group_size: the number of inputs that share a scale: a multiple of 16 that divides `I`, or
            None for the whole row.
        implementation: the back end to use; by default the fastest that supports the call.

    Example:
        >>> weight = jaxops.quantize_weight(jnp.arange(-8.0, 8)[None], jnp.int4, group_size=16)
        >>> weight.shape, weight.values.nbytes, jaxops.linear(jnp.ones(16), weight).round().item()
        ((1, 16), 8, -8.0)
    """
    weight, dtype = arguments.as_floating(weight, "weight"), _read_dtype(dtype, ("int8", "int4"))
    if weight.ndim < 2:
        raise ValueError(f"weight must have shape [..., O, I], got {weight.shape}; reshape it")
    count, inputs = 1, weight.shape[-1]
    if group_size is not None:
        size = arguments.static_int(group_size, "group_size")
        if size <= 0 or size % _GROUP_STEP or inputs % size:
            raise ValueError(
                f"group_size must be a multiple of {_GROUP_STEP} that divides I = {inputs}, got "
                f"{size}; pass None for one scale in each row"
            )
        count = max(inputs // size, 1)
    return _quantize(weight, bits=jnp.iinfo(dtype).bits, count=count, implementation=implementation)


def read_quantized(weight: QuantizedWeight) -> QuantizedWeight:
    """Checks that the leaves still fit together, since a tree map may have changed them."""
    values = arguments.as_array(weight.values, "weight.values")
    size = -(-weight.inputs * weight.bits // 8)
    if values.dtype not in (jnp.int8, jnp.uint8) or values.shape[-1:] != (size,):
        raise ValueError(
            f"weight.values must be int8 or uint8 [..., O, {size}], got {values.dtype} "
            f"{values.shape}; leave the dtype and the last axis of a QuantizedWeight as they are"
        )
    scale = arguments.as_floating(weight.scale, "weight.scale")
    offset = weight.offset
    offset = None if offset is None else arguments.as_floating(offset, "weight.offset")
    _check_groups((*values.shape[:-1], weight.inputs), scale, offset, "weight.")
    return dataclasses.replace(weight, values=values, scale=scale, offset=offset)


def _check_groups(shape: tuple[int, ...], scale: Array, offset: Array | None, of: str) -> None:
    if not shape:
        raise ValueError(f"{of}values must have shape [..., O, I], got a scalar")
    count = scale.shape[-1] if scale.ndim else 0
    fits = count == 1 or (count > 1 and shape[-1] % (count * _GROUP_STEP) == 0 < shape[-1])
    if scale.shape[:-1] != shape[:-1] or not fits:
        raise ValueError(
            f"{of}scale must have shape [..., O, groups] for values [..., O, I] = {shape}, where "
            f"a group is the whole row or a multiple of {_GROUP_STEP} inputs, got {scale.shape}"
        )
    if offset is not None and offset.shape != scale.shape:
        raise ValueError(
            f"{of}offset must have the shape of the scale, {scale.shape}, got {offset.shape}; "
            "broadcast it"
        )


def _read_dtype(given: Any, names: tuple[str, ...]) -> Any:
    problem = f"dtype must be one of {', '.join(names)}, got {given!r}; pass jnp.int8"
    try:
        dtype = jnp.dtype(object if isinstance(given, Array) else given)
    except (TypeError, ValueError):
        raise TypeError(problem) from None
    if dtype.name not in names:
        raise TypeError(problem)
    return dtype


def _byte(dtype: Any) -> Any:
    return jnp.int8 if jnp.iinfo(dtype).min else jnp.uint8


def _by_rows(function: Any, *arrays: Array) -> Array:
    """Runs a function of whole rows, whose reshapes an Explicit mesh could not follow."""
    (labels, _) = _layout(arrays[0])[1]
    signature = sharding.Signature((labels,) * len(arrays), (labels,))
    return sharding.with_inferred_shardings(function, signature, arrays)[0]


@compiled
def _dequantize(weight: QuantizedWeight, *, dtype: Any) -> Array:
    def function(values: Array, scale: Array, offset: Array | None = None) -> tuple[Array]:
        return (groups.dequantize(values, scale, offset, weight.bits, weight.inputs, dtype),)

    return _by_rows(function, *jax.tree.leaves(weight))


@compiled
def _store(values: Any, *, dtype: Any) -> Array:
    def function(values: Array) -> tuple[Array]:
        limits = jnp.iinfo(dtype)
        values = saturate(values, np.int32).clip(limits.min, limits.max).astype(_byte(dtype))
        return (groups.pack(values) if limits.bits == 4 else values,)

    return _by_rows(function, values)


@compiled
def _quantize(
    weight: Array, *, bits: int, count: int, implementation: Implementation | None
) -> QuantizedWeight:
    operands = {"weight": lax.stop_gradient(weight)}
    values, scale = run(_OP, "quantize_weight", operands, implementation, bits=bits, groups=count)
    return QuantizedWeight(values, scale, None, bits, weight.shape[-1])
