"""A linear layer."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import accumulation_dtype, as_array
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.reductions.arguments import inexact_dtype
from jaxops.reference import linear as reference
from jaxops.xla import linear as xla


def _layout(x: Array, weight: Array) -> Layout:
    rows = tuple(f"row{axis}" for axis in range(x.ndim - 1))
    of_weight = (*rows[: weight.ndim - 2], "output", "input")
    return {"x": (*rows, "input"), "weight": of_weight}, [(*rows, "output")]


_OP = Op(reference.product, _layout, {"xla": xla.PASSES}, broadcasts=True)


@accepts_foreign
def linear(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x @ weight.T + bias`, accumulated in at least float32.

    For a few rows, as in decoding, a CPU reads the weight once where it lies: it is neither
    transposed nor widened as a whole. For more, this is the plain product.

    Args:
        x: `[..., I]`.
        weight: `[O, I]`, as PyTorch and checkpoints store it. It may be narrower than `x`.
        bias: `[O]`.
        implementation: the back end to use; by default the fastest that can take the call.

    Returns:
        `[..., O]`, of the type that `jax.numpy` gives. A float8 weight or bias has no say in it.

    Example:
        >>> weight = jnp.array([[1, 2], [3, 4], [5, 6]], jnp.bfloat16)
        >>> jaxops.linear(jnp.array([1.0, 0.5]), weight).tolist()
        [2.0, 5.0, 8.0]
    """
    return _linear(*read_layer(x, weight, bias), implementation=implementation)


def read_layer(x: Any, weight: Any, bias: Any) -> tuple[Array, Array, Array | None]:
    """Checks that a layer's input, weight and bias fit together."""
    x, weight = as_array(x, "x"), as_array(weight, "weight")
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape [O, I], got {weight.shape}; reshape it")
    if x.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"x must have shape [..., {weight.shape[1]}] to match weight [O, I] = {weight.shape}, "
            f"got {x.shape}; a weight that is stored as [I, O], as in Flax, goes in as weight.T"
        )
    bias = None if bias is None else as_array(bias, "bias")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(
            f"bias must have shape [O] = {weight.shape[:1]}, got {bias.shape}; "
            "give one number for each row of weight"
        )
    return x, weight, bias


@compiled
def _linear(
    x: Array, weight: Array, bias: Array | None, *, implementation: Implementation | None
) -> Array:
    def promoted(*others: Array) -> jnp.dtype:
        wide = [a for a in others if not (jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize < 2)]
        dtype = jnp.result_type(x, *wide)
        return dtype if len(wide) == len(others) else inexact_dtype(dtype)

    dtype = promoted(*jax.tree.leaves((weight, bias)))
    sums = accumulation_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    # float8 has a range of its own, which only a wider type is sure to hold.
    narrow = promoted(weight)
    operands = narrow if jnp.issubdtype(narrow, jnp.floating) and narrow.itemsize > 1 else sums
    (y,) = dispatch.run(
        _OP,
        "linear",
        {"x": x, "weight": weight},
        implementation,
        operand_dtype=operands,
        dtype=sums,
    )
    return (y if bias is None else y + bias.astype(sums)).astype(dtype)
