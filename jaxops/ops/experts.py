"""Linear layers with one weight for each expert.

Two ops do the work: the matmul of each row with its expert's weight, and, for the weight gradient,
the sum of each expert's outer products. Their operands are:

- `numbers` `[E]`, the experts' ids, which tell a device which experts its shard holds;
- `weight` `[E, O, I]`, or `[E, I, O]` with `inputs_first`. The outer products use only its shape,
  dtype and sharding. A quantized weight also has `scale`, `offset` and `packing` (its bits and I);
- `experts` `[...]`, int32 from -1 to E;
- `x`, or `left` and `right`, whose rows broadcast to `experts`.

The weight is listed before the rows, so if one mesh axis shards both, the rows are gathered.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import autodiff, dispatch, sharding
from jaxops.core.arguments import (
    accumulation_dtype,
    as_array,
    as_positions,
    clamp_positions,
    static_flag,
)
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.preference import preferred_implementation, use_implementation
from jaxops.core.tracing import compiled, with_current_settings
from jaxops.numerics.packing import edges_passed
from jaxops.ops.linear import result_dtype
from jaxops.ops.quantize import Quantized
from jaxops.ops.quantized_weight import QuantizedWeight, read_quantized
from jaxops.ops.reductions.arguments import inexact_dtype
from jaxops.reference import experts as reference
from jaxops.xla import experts as xla

# Row counts and block offsets are int32.
_MOST_ROWS = 2**30


def _labels(numbers: Array, experts: Array) -> tuple[sharding.Labels, sharding.Labels]:
    """Returns the axis labels of the experts and of the rows. Axes added by `vmap` come first."""
    rows = tuple(f"row{axis}" for axis in range(experts.ndim))
    return (*rows[: numbers.ndim - 1], "expert"), rows


def _product_layout(
    numbers: Array, experts: Array, inputs_first: bool, packing: Any = None
) -> Layout:
    own, rows = _labels(numbers, experts)
    matrix = "first", None if packing else "second"  # Groups and packed bytes stay whole.
    inputs, outputs = matrix if inputs_first else matrix[::-1]
    stored = dict.fromkeys(("weight", "scale", "offset"), own + matrix)
    return {"numbers": own, **stored, "x": (*rows, inputs), "experts": rows}, [(*rows, outputs)]


def _outer_layout(numbers: Array, experts: Array) -> Layout:
    own, rows = _labels(numbers, experts)
    operands = {"numbers": own, "weight": (*own, "first", "second"), "experts": rows}
    return operands | {"left": (*rows, "first"), "right": (*rows, "second")}, [operands["weight"]]


def _llvm(name: str) -> Passes[Any]:
    from jaxops.llvm import experts

    return getattr(experts, name)


def _op(name: str, formula: Any, layout: Any) -> Op:
    implementations: Any = {"llvm": functools.partial(_llvm, name), "xla": getattr(xla, name)}
    return Op(formula, layout, implementations, broadcasts=True, loops_over_batch=True)


_PRODUCT = _op("PRODUCT", reference.product, _product_layout)
_OUTER = _op("OUTER", reference.outer, _outer_layout)


@accepts_foreign
def expert_linear(
    x: ArrayLike,
    weight: ArrayLike | QuantizedWeight,
    experts: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    inputs_first: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns `x[...] @ weight[experts[...]].T + bias[experts[...]]`, for a mixture of experts.

    The cost is proportional to the number of rows, and no row is dropped however uneven the
    routing. An expert with no rows has no effect, even if its weight holds NaN.

    Args:
        x: `[..., I]`. Its batch axes broadcast with `experts`, so `x[:, None]` with `experts`
            `[T, k]` gives `[T, k, O]`.
        weight: `[E, O, I]`. It may be narrower than `x`, or a `QuantizedWeight`.
        experts: integers `[...]`. An id outside 0 to E - 1 has zero output and zero gradient.
        bias: `[E, O]`.
        inputs_first: whether the weight is `[E, I, O]`.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `[..., O]`, with the dtype and the accuracy of `linear`.

    Example:
        >>> weight = jnp.array([[[1.0, 0.0]], [[0.0, 10.0]]])
        >>> jaxops.expert_linear(jnp.array([2.0, 3.0]), weight, [1, 0, -1]).tolist()
        [[30.0], [2.0], [0.0]]
    """
    inputs_first, x = static_flag(inputs_first, "inputs_first"), as_array(x, "x")
    stored = _read_weight(weight, inputs_first)
    count, outputs, inputs = (stored.shape[i] for i in ((0, 2, 1) if inputs_first else (0, 1, 2)))
    if x.shape[-1:] != (inputs,):
        form, other = ("[E, I, O]", "[E, O, I]") if inputs_first else ("[E, O, I]", "[E, I, O]")
        raise ValueError(
            f"x must have shape [..., {inputs}] to match weight {form} = {stored.shape}, got "
            f"{x.shape}; for one that is stored as {other}, pass inputs_first={not inputs_first}"
        )
    experts = as_positions(experts, "experts")
    try:
        rows = jnp.broadcast_shapes(x.shape[:-1], experts.shape)
    except ValueError:
        raise ValueError(
            f"experts must broadcast with the batch axes {x.shape[:-1]} of x, got shape "
            f"{experts.shape}; for k experts [T, k] of each row of x [T, I], pass x[:, None]"
        ) from None
    _check_rows(math.prod(rows), "x and experts")
    bias = None if bias is None else as_array(bias, "bias")
    if bias is not None and bias.shape != (count, outputs):
        raise ValueError(
            f"bias must have shape [E, O] = {(count, outputs)}, got {bias.shape}; "
            "give each expert one number for each output"
        )
    return _expert_linear(
        x, stored, experts, bias, inputs_first=inputs_first, implementation=implementation
    )


@accepts_foreign
def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    implementation: Implementation | None = None,
) -> Array:
    """Multiplies consecutive groups of rows, each by its own matrix, as `jax.lax.ragged_dot` does.

    The cost is proportional to the number of rows. The matrix of an empty group has no effect.

    Args:
        lhs: `[M, I]`.
        rhs: `[G, I, O]`.
        group_sizes: non-negative integers `[G]` that sum to at most M. Traced sizes are clamped.
            Rows past the last group have zero output and zero gradient.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `[M, O]`, with the dtype and the accuracy of `linear`.

    Example:
        >>> jaxops.ragged_dot(jnp.ones((4, 1)), jnp.array([[[2.0]], [[3.0]]]), [1, 2]).tolist()
        [[2.0], [3.0], [3.0], [0.0]]
    """
    if isinstance(rhs, QuantizedWeight | Quantized):
        raise TypeError("rhs must be an array; pass a QuantizedWeight to expert_linear instead")
    lhs, rhs = as_array(lhs, "lhs"), as_array(rhs, "rhs")
    if lhs.ndim != 2:
        raise ValueError(f"lhs must have shape [M, I], got {lhs.shape}; reshape it, or use vmap")
    if rhs.ndim != 3 or rhs.shape[1] != lhs.shape[1]:
        raise ValueError(
            f"rhs must have shape [G, I, O] with the I = {lhs.shape[1]} of lhs, got {rhs.shape}; "
            "for a weight that is stored as [G, O, I], use expert_linear"
        )
    _check_rows(rows := lhs.shape[0], "lhs")
    sizes = as_positions(group_sizes, "group_sizes", low=0, high=rows)
    if sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"group_sizes must have shape [G] = {rhs.shape[:1]}, got {sizes.shape}; "
            "give each matrix of rhs its number of rows"
        )
    if isinstance(sizes, np.ndarray) and isinstance(rows, int) and sizes.sum() > rows:
        raise ValueError(
            f"group_sizes must sum to at most the {rows} rows of lhs, got {sizes.sum()}; "
            "pass each group's number of rows, not its end"
        )
    return _ragged_dot(lhs, rhs, sizes, implementation=implementation)


def _read_weight(weight: Any, inputs_first: bool) -> Array | QuantizedWeight:
    if isinstance(weight, Quantized):
        raise TypeError(
            "weight must be an array or a QuantizedWeight, got the result of quantize; "
            "make it with quantize_weight(weight, dtype, group_size=None)"
        )
    quantized = isinstance(weight, QuantizedWeight)
    if quantized and inputs_first:
        raise ValueError(
            "inputs_first must be False for a QuantizedWeight, which is always [E, O, I]; make it "
            "with quantize_weight(weight.mT, dtype)"
        )
    weight = read_quantized(weight) if quantized else as_array(weight, "weight")
    if len(weight.shape) != 3:
        form = "[E, I, O]" if inputs_first else "[E, O, I]"
        raise ValueError(f"weight must have shape {form}, got {weight.shape}; stack the experts")
    return weight


def _check_rows(rows: Any, name: str) -> None:
    if isinstance(rows, int) and rows >= _MOST_ROWS:
        raise ValueError(f"{name} must have fewer than 2**30 rows, got {rows}; split the call")


@compiled
def _ragged_dot(
    lhs: Array, rhs: Array, sizes: Array, *, implementation: Implementation | None
) -> Array:
    def groups(sizes: Array) -> tuple[Array]:
        rows = lhs.shape[0]
        sizes = clamp_positions(sizes, 0, rows)
        if isinstance(most := rows * sizes.shape[0], int) and most >= 2**31:  # A sum could wrap.
            return (
                edges_passed(
                    lax.associative_scan(lambda a, b: (a + b).clip(max=rows), sizes), rows
                ),
            )
        return (edges_passed(lax.cumsum(sizes), rows),)

    whole = sharding.Signature(((None,),), ((None,),))
    (experts,) = sharding.with_inferred_shardings(groups, whole, [sizes])
    return _layer("ragged_dot", lhs, rhs, experts, None, True, implementation)


@compiled
def _expert_linear(
    x: Array,
    weight: Array | QuantizedWeight,
    experts: Array,
    bias: Array | None,
    *,
    inputs_first: bool,
    implementation: Implementation | None,
) -> Array:
    experts = clamp_positions(experts, -1, weight.shape[0])
    return _layer("expert_linear", x, weight, experts, bias, inputs_first, implementation)


def _layer(
    name: str,
    x: Array,
    weight: Array | QuantizedWeight,
    experts: Array,
    bias: Array | None,
    inputs_first: bool,
    implementation: Implementation | None,
) -> Array:
    operands: dict[str, Any] = {"weight": weight}
    options: dict[str, Any] = {"inputs_first": inputs_first, "packing": None}
    if isinstance(weight, QuantizedWeight):
        weight, dtype = lax.stop_gradient(weight), inexact_dtype(x.dtype)
        operands = {"weight": weight.values, "scale": weight.scale, "offset": weight.offset}
        narrow = dtype if dtype == jnp.bfloat16 else accumulation_dtype(dtype)  # Avoids overflow.
        options["packing"] = weight.bits, weight.inputs
    else:
        dtype, narrow = result_dtype(x, weight, bias), result_dtype(x, weight)
    sums = accumulation_dtype(dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    wide_enough = jnp.issubdtype(narrow, jnp.floating) and narrow.itemsize > 1
    options |= {"operand_dtype": narrow if wide_enough else sums, "dtype": sums}
    # `vmap` merges its axis into the leading one, so that a shared weight gets one gradient.
    rows = 1, *jnp.broadcast_shapes(x.shape[:-1], experts.shape)
    x = jnp.expand_dims(x, range(len(rows) + 1 - x.ndim))
    experts = experts + jnp.zeros(rows, jnp.int32)
    operands = {key: a for key, a in operands.items() if a is not None}
    y = _product(name, operands | {"x": x, "experts": experts}, options, implementation)
    if bias is not None:
        y = _add_bias(y, experts, bias.astype(sums))
    return jnp.squeeze(y, 0).astype(dtype)


def _product(
    name: str,
    operands: dict[str, Array],
    options: dict[str, Any],
    implementation: Implementation | None,
) -> Array:
    """Runs the grouped matmul, with a backward pass built from the module's two ops."""
    preferred, inputs_first = preferred_implementation(), options["inputs_first"]
    names = tuple(operands)

    @with_current_settings
    def run(op: Op, name: str, arrays: dict[str, Array], **options: Any) -> Array:
        # The barrier makes this a materialized operand, without which the XLA implementation gets
        # no sharding rule.
        numbers = lax.optimization_barrier(jnp.arange(arrays["weight"].shape[0], dtype=jnp.int32))
        with use_implementation(preferred):  # The backward pass is traced later.
            return dispatch.run(op, name, {"numbers": numbers} | arrays, implementation, **options)[
                0
            ]

    def forward(*arrays: Array) -> list[Array]:
        return [run(_PRODUCT, name, dict(zip(names, arrays, strict=True)), **options)]

    @with_current_settings
    def backward(arrays: Any, _: Any, cotangents: Any, wanted: Sequence[bool]) -> list[Array]:
        named, gradients = dict(zip(names, arrays, strict=True)), []
        x, narrow = named["x"], options["operand_dtype"]
        d_y = cotangents[0].astype(narrow)
        if wanted[names.index("weight")]:
            left, right = (x.astype(narrow), d_y)[:: 1 if inputs_first else -1]
            pairs = {"weight": named["weight"], "left": left, "right": right}
            pairs["experts"] = named["experts"]
            gradients.append(run(_OUTER, f"{name}_weight_gradient", pairs, dtype=options["dtype"]))
        if wanted[names.index("x")]:
            transposed = options | {"inputs_first": not inputs_first}
            d_x = run(_PRODUCT, f"{name}_backward", named | {"x": d_y}, **transposed)
            shared = [axis for axis, n in enumerate(x.shape) if n != d_x.shape[axis]]
            d_x = d_x.sum(shared, keepdims=True)
            gradients.append((d_x if jnp.iscomplexobj(x) else d_x.real).astype(x.dtype))
        return gradients

    # An operand gets a gradient with its own sharding only if JAX sees it being resharded.
    labels, results = _product_layout(
        jnp.empty(0), operands["experts"], inputs_first, options["packing"]
    )
    visible = tuple(sharding.visible_labels(labels[key], a.shape) for key, a in operands.items())
    arrays = sharding.vary_like(list(operands.values()))
    arrays = sharding.resharded(sharding.Signature(visible, tuple(results)), arrays)
    axes = [0 if key in ("x", "experts") else None for key in names]
    return autodiff.differentiable(forward, backward, forward, batch_axes=[*axes, 0])(*arrays)[0]


def _add_bias(y: Array, experts: Array, bias: Array) -> Array:
    def add(y: Array, experts: Array, bias: Array) -> tuple[Array]:
        return (y + jnp.pad(bias, [(0, 1), (0, 0)])[experts],)  # Ids -1 and E read the zero row.

    labels = tuple(f"axis{i}" for i in range(y.ndim))
    signature = sharding.Signature((labels, labels[:-1], (None, labels[-1])), (labels,))
    return sharding.with_inferred_shardings(add, signature, [y, experts, bias])[0]
