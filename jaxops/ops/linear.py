"""A linear layer."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import accumulation_dtype, as_array, as_floating, static_flag
from jaxops.core.backends import Implementation, Passes
from jaxops.core.casts import is_float8
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.quantize import Quantized
from jaxops.ops.quantized_weight import QuantizedWeight, read_quantized
from jaxops.ops.reductions.arguments import DType, inexact_dtype
from jaxops.reference import linear as reference
from jaxops.xla import linear as xla


def _layout(x: Array, weight: Array, inputs_first: bool) -> Layout:
    rows = tuple(f"row{axis}" for axis in range(x.ndim - 1))
    matrix = ("input", "output") if inputs_first else ("output", "input")
    stored = dict.fromkeys(("weight", "scale", "offset"), rows[: weight.ndim - 2] + matrix)
    return {"x": (*rows, "input"), **stored}, [(*rows, "output")]


def _llvm(name: str) -> Passes[Any]:
    from jaxops.llvm.linear import matmul

    return getattr(matmul, name)


_OP = Op(
    reference.product,
    _layout,
    {"llvm": functools.partial(_llvm, "PASSES"), "xla": xla.PASSES},
    broadcasts=True,
)
# The op has its own backward passes, since autodiff would save the whole dequantized weight.
_QUANTIZED_OP = Op(
    reference.product,
    _layout,
    {"llvm": functools.partial(_llvm, "QUANTIZED_PASSES"), "xla": xla.QUANTIZED_PASSES},
    broadcasts=True,
)


@accepts_foreign
def linear(
    x: ArrayLike,
    weight: ArrayLike | QuantizedWeight | Quantized,
    bias: ArrayLike | None = None,
    *,
    inputs_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x @ weight.T + bias`, accumulated in at least float32.

    On a CPU the weight is read in place, in its stored dtype: it is never transposed or converted
    as a whole. With a quantized weight, `x` may be quantized to 16 bits in small groups.

    Args:
        x: `[..., I]`.
        weight: `[O, I]`, as PyTorch and checkpoints store it. It may have a narrower dtype than
            `x`. It may also be a `QuantizedWeight`, or the result of `quantize` along `I`; a
            quantized weight gets no gradient.
        bias: `[O]`.
        inputs_first: whether the weight is `[I, O]`, as in Flax and Haiku.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `[..., O]`, in the dtype that `jax.numpy` would return. A float8 weight or bias does not
        affect that dtype, and integers give at least int32. With a quantized weight, the result has
        the dtype of `x`.

    Example:
        >>> weight = jnp.array([[1, 2], [3, 4], [5, 6]], jnp.bfloat16)
        >>> jaxops.linear(jnp.array([1.0, 0.5]), weight).tolist()
        [2.0, 5.0, 8.0]
    """
    inputs_first, scale = static_flag(inputs_first, "inputs_first"), None
    if isinstance(weight, Quantized):
        scale, weight = as_floating(weight.scale, "weight.scale"), weight.values
    elif isinstance(weight, QuantizedWeight) and inputs_first:
        raise ValueError(
            "inputs_first must be False for a QuantizedWeight, which is always [O, I]; make it "
            "with quantize_weight(kernel.T, dtype)"
        )
    x, weight, bias = read_layer(x, weight, bias, inputs_first)
    outputs = weight.shape[inputs_first]
    if scale is not None and scale.shape not in ((), (outputs,)):
        raise ValueError(
            f"weight.scale must be one number or have shape [O] = ({outputs},), got {scale.shape}; "
            f"make the weight with quantize(weight, dtype, axis={0 if inputs_first else -1})"
        )
    if _is_transposed(weight):  # XLA cancels the two transposes, and the weight is read as stored.
        weight, inputs_first = weight.T, not inputs_first
    return _linear(x, weight, bias, scale, inputs_first=inputs_first, implementation=implementation)


def read_layer(
    x: Any, weight: Any, bias: Any, inputs_first: bool | None = None
) -> tuple[Array, Any, Array | None]:
    """Checks that a layer's arrays fit together. `inputs_first` is None for an op without it."""
    x, quantized = as_array(x, "x"), isinstance(weight, QuantizedWeight)
    weight = read_quantized(weight) if quantized else as_array(weight, "weight")
    form, other = ("[I, O]", "[O, I]") if inputs_first else ("[O, I]", "[I, O]")
    if len(weight.shape) != 2:
        raise ValueError(f"weight must have shape {form}, got {weight.shape}; reshape it")
    outputs, inputs = weight.shape[::-1] if inputs_first else weight.shape
    if x.shape[-1:] != (inputs,):
        remedy = "weight.T" if inputs_first is None else f"inputs_first={not inputs_first}"
        remedy = "weight.T to quantize_weight" if quantized else remedy
        raise ValueError(
            f"x must have shape [..., {inputs}] to match weight {form} = {weight.shape}, "
            f"got {x.shape}; for a weight that is stored as {other}, pass {remedy}"
        )
    bias = None if bias is None else as_array(bias, "bias")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(
            f"bias must have shape [O] = ({outputs},), got {bias.shape}; "
            "give one number for each output"
        )
    return x, weight, bias


def _is_transposed(weight: Array) -> bool:
    """Tells whether the traced program has just transposed the array. This affects only speed."""
    step = getattr(weight, "parent", None)
    return getattr(step, "primitive", None) is lax.transpose_p


def result_dtype(*arrays: Array | None) -> DType:
    """Promotes like `jax.numpy`, and also handles the dtypes of 8 bits or fewer that it rejects."""
    given = [a for a in arrays if a is not None]
    floats = [a for a in given if jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize == 1]
    others = [_promotable(a) for a in given if not any(a is narrow for narrow in floats)]
    dtype = jnp.result_type(bool, *others)
    if floats and not jnp.issubdtype(dtype, jnp.inexact):
        return given[0].dtype if floats[0] is given[0] else inexact_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < 4:  # A single product could wrap.
        return jnp.dtype(jnp.int32)
    return dtype


def _promotable(x: Array) -> Any:
    return jnp.int8 if jnp.issubdtype(x.dtype, jnp.integer) and jnp.iinfo(x.dtype).bits < 8 else x


@compiled
def _linear(
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None,
    scale: Array | None,
    *,
    inputs_first: bool,
    implementation: Implementation | None,
) -> Array:
    operands: dict[str, Any] = {"x": x, "weight": weight}
    bits = None
    if isinstance(weight, QuantizedWeight):
        weight, dtype, bits = lax.stop_gradient(weight), inexact_dtype(x.dtype), weight.bits
        operands |= {"weight": weight.values, "scale": weight.scale, "offset": weight.offset}
        narrow = dtype if dtype == jnp.bfloat16 else accumulation_dtype(dtype)  # Avoids overflow.
    elif scale is None:
        dtype, narrow = result_dtype(x, weight, bias), result_dtype(x, weight)
    else:
        operands["weight"], scale = lax.stop_gradient((weight, scale))
        dtype = inexact_dtype(x.dtype)
        narrow = result_dtype(x.astype(dtype), weight)
        bits = 8 if weight.dtype == jnp.int8 or is_float8(weight.dtype) else None
    sums = accumulation_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    # float8 has a range of its own, which only a wider dtype is sure to hold.
    operand_dtype = narrow if jnp.issubdtype(narrow, jnp.floating) and narrow.itemsize > 1 else sums
    (y,) = dispatch.run(
        _OP if bits is None else _QUANTIZED_OP,
        "linear",
        operands,
        implementation,
        inputs_first=inputs_first,
        operand_dtype=operand_dtype,
        dtype=sums,
        bits=bits,
    )
    y = y if scale is None else y * scale.astype(sums)
    return (y if bias is None else y + bias.astype(sums)).astype(dtype)
