"""Cross-entropy, from logits or fused with a linear layer."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import arguments
from jaxops.core.backends import Implementation, Passes
from jaxops.core.casts import nan_unless, saturate
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled, compiled_inline
from jaxops.numerics.entropy import Statistics, join_shards
from jaxops.ops.attention.validation import read_soft_cap
from jaxops.ops.linear import read_layer
from jaxops.ops.quantize import Quantized
from jaxops.ops.quantized_weight import QuantizedWeight
from jaxops.reference import losses as reference
from jaxops.xla.losses import logits as xla_logits
from jaxops.xla.losses import products as xla_products

_IGNORED = -1


class _Targets(NamedTuple):
    """An option that is None has no effect."""

    labels: Array  # int32: a class, `_IGNORED`, or the number of classes for a bad label
    where: Array | None
    label_smoothing: Array | None
    z_loss: Array | None


def _layout(labels: Array) -> Layout:
    rows = tuple(f"row{axis}" if axis else "batch" for axis in range(labels.ndim))
    operands = {
        **dict.fromkeys(("logits", "x"), (*rows, None)),
        **dict.fromkeys(("bias", "classes"), ("class",)),
        **dict.fromkeys(("weight", "scale", "offset"), ("class", None)),
        "labels": rows,
    }
    return operands, [rows] * len(Statistics._fields)


def _pallas() -> Passes[Any]:
    from pallas_kernels import cross_entropy as kernels

    return Passes(
        kernels.Call,
        kernels.forward,
        kernels.backward,
        kernels.unsupported_reason,
        kernels.slower_reason,
    )


def _llvm() -> Passes[Any]:
    from jaxops.llvm.losses import logits

    return logits.PASSES


def _llvm_products() -> Passes[Any]:
    from jaxops.llvm.losses import products

    return products.PASSES


_OF_LOGITS = Op(
    reference.of_logits,
    _layout,
    {"pallas": _pallas, "llvm": _llvm, "xla": xla_logits.PASSES},
    hints=frozenset({"insisted"}),
)
_OF_PRODUCTS = Op(
    reference.of_products,
    _layout,
    {"llvm": _llvm_products, "xla": xla_products.PASSES},
    hints=frozenset({"classes", "size"}),
    loops_over_batch=True,
    join=join_shards,
)


@accepts_foreign
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    logits_soft_cap: float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the cross-entropy loss of each token, with no weighting or averaging.

    With z the soft-capped logits and s the label smoothing, the loss is `lse(z) - (1 - s) *
    z[label] - s * mean(z) + z_loss * lse(z)**2`.

    Args:
        logits: `[..., V]`.
        labels: integers `[...]`. An out-of-range label raises an error if it is concrete, and gives
            NaN if it is traced.
        where: booleans that broadcast to the labels. A token where it is false is ignored: it has
            zero loss and zero gradient, whatever its label and logits hold.
        ignore_index: a token with this label is ignored too. None ignores no label.
        label_smoothing: the fraction of the target that is spread evenly over all classes. It may
            be a traced scalar.
        z_loss: the weight of the squared log-sum-exp. It may be a traced scalar.
        logits_soft_cap: bounds the logits smoothly to plus or minus this. -inf stays -inf.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `[...]`, at least float32.

    Example:
        >>> losses = jaxops.cross_entropy(jnp.array([[1e8, 1e8], [jnp.nan, 0]]), [0, -100])
        >>> print(*(round(loss, 4) for loss in losses.tolist()))
        0.6931 0.0
    """
    logits = arguments.as_floating(logits, "logits")
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"logits must have shape [..., V], got {logits.shape}; pass one for each class"
        )
    targets = _read_targets(logits.shape, labels, where, ignore_index, label_smoothing, z_loss)
    cap = read_soft_cap(logits_soft_cap, logits.dtype)
    return _cross_entropy(logits, targets, soft_cap=cap, implementation=implementation)


@accepts_foreign
def linear_cross_entropy(
    x: ArrayLike,
    weight: ArrayLike | QuantizedWeight,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    ignore_index: int | None = -100,
    label_smoothing: ArrayLike = 0.0,
    z_loss: ArrayLike = 0.0,
    logits_soft_cap: float | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Computes `cross_entropy` of `x @ weight.T + bias`, without storing all the logits.

    The logits are at least float32. Ignored tokens are skipped in the matmuls. The weight may be
    sharded over its classes, and is not gathered.

    Args:
        x: `[..., I]`.
        weight: `[V, I]`, as in `linear`. It may be a `QuantizedWeight`, which gets no gradient.
        labels: as in `cross_entropy`.
        bias: `[V]`. A class with a bias of -inf is never predicted.
        where: as in `cross_entropy`.
        ignore_index: as in `cross_entropy`.
        label_smoothing: as in `cross_entropy`.
        z_loss: as in `cross_entropy`.
        logits_soft_cap: as in `cross_entropy`.
        implementation: the back end to use. "reference" materializes all the logits.

    Example:
        >>> round(jaxops.linear_cross_entropy(jnp.ones(3), jnp.ones((4, 3)), 2).item(), 4)
        1.3863
    """
    if isinstance(weight, Quantized):
        raise TypeError(
            "weight must be an array or a QuantizedWeight, got the result of quantize; "
            "make it with quantize_weight(weight, dtype, group_size=None)"
        )
    x = arguments.as_floating(x, "x")
    dtypes = [x.dtype]
    if not isinstance(weight, QuantizedWeight):
        weight = arguments.as_floating(weight, "weight")
        dtypes.append(weight.dtype)
    layer = read_layer(x, weight, None if bias is None else arguments.as_real(bias, "bias"))
    if weight.shape[0] == 0:
        raise ValueError(f"weight must have a row for each class, got shape {weight.shape}")
    shape = (*x.shape[:-1], weight.shape[0])
    targets = _read_targets(shape, labels, where, ignore_index, label_smoothing, z_loss)
    cap = read_soft_cap(logits_soft_cap, *dtypes)
    return _linear_cross_entropy(*layer, targets, soft_cap=cap, implementation=implementation)


def _read_targets(
    shape: tuple[int, ...], labels: Any, where: Any, ignored: Any, smoothing: Any, z_loss: Any
) -> _Targets:
    labels, size = arguments.as_integers(labels, "labels"), shape[-1]
    if labels.shape != shape[:-1]:
        raise ValueError(
            f"labels must have shape {shape[:-1]}, one for each row of the logits, got "
            f"{labels.shape}; pass each token's class as an integer, not one-hot"
        )
    if where is not None:
        known, where = arguments.as_exact(where, "where"), arguments.as_mask(where, "where")
        arguments.check_broadcasts_to(where.shape, labels.shape, "where", "the labels' shape")
        where = known if isinstance(known, np.ndarray) else where

    concrete = isinstance(labels, np.ndarray) and isinstance(size, int)
    xp: Any = np if concrete else jnp
    classes = saturate(labels, np.int32)
    classes = xp.where((classes >= 0) & (classes < size), classes, size)
    if ignored is not None:
        ignored, limits = arguments.static_int(ignored, "ignore_index"), jnp.iinfo(labels.dtype)
        if limits.min <= ignored <= limits.max:
            classes = xp.where(labels == labels.dtype.type(ignored), _IGNORED, classes)
    if concrete and not isinstance(where, jax.Array):
        bad = labels[(classes == size) & (True if where is None else where)]
        if bad.size:
            raise ValueError(
                f"labels must lie between 0 and {size - 1}, or equal ignore_index={ignored}, got "
                f"{bad[0]}; mark padding with ignore_index or where"
            )
    factors = _read_factor(smoothing, "label_smoothing", 1), _read_factor(z_loss, "z_loss")
    return _Targets(classes.astype(np.int32), where, *factors)


def _read_factor(given: Any, name: str, most: float = math.inf) -> Any:
    known = arguments.as_exact(given, name)
    if arguments.as_real(given, name).ndim:
        raise ValueError(f"{name} must be one number, got shape {known.shape}; pass a scalar")
    if not isinstance(known, np.ndarray):
        return known
    if not (0 <= known <= most and np.isfinite(known)):
        bounds = "finite, and 0 or more" if most == math.inf else f"between 0 and {most}"
        raise ValueError(f"{name} must be {bounds}, got {known}; 0 has no effect")
    return float(known) or None


@compiled_inline
def _cross_entropy(
    logits: Array,
    targets: _Targets,
    *,
    soft_cap: float | None,
    implementation: Implementation | None,
) -> Array:
    operands, size = {"logits": logits}, logits.shape[-1]
    options = {"soft_cap": soft_cap, "insisted": implementation == "llvm"}
    return _loss(_OF_LOGITS, "cross_entropy", operands, size, targets, implementation, **options)


@compiled
def _linear_cross_entropy(
    x: Array,
    weight: Array | QuantizedWeight,
    bias: Array | None,
    targets: _Targets,
    *,
    soft_cap: float | None,
    implementation: Implementation | None,
) -> Array:
    if x.ndim == 1:  # `vmap` needs a batch axis to merge its own into.
        batch = targets._replace(labels=targets.labels[None])
        settings: Any = {"soft_cap": soft_cap, "implementation": implementation}
        return _linear_cross_entropy(x[None], weight, bias, batch, **settings)[0]
    size = weight.shape[0]
    classes = jnp.arange(size, dtype=jnp.int32)
    operands: dict[str, Any] = {"x": x, "weight": weight, "bias": bias, "classes": classes}
    floats, bits = [x, weight, bias], None
    if isinstance(weight, QuantizedWeight):
        weight, floats, bits = lax.stop_gradient(weight), [x, bias], weight.bits
        operands |= {"weight": weight.values, "scale": weight.scale, "offset": weight.offset}
    dtype = arguments.accumulation_dtype(*(a.dtype for a in jax.tree.leaves(floats)))
    options = {"soft_cap": soft_cap, "dtype": dtype, "size": size, "bits": bits}
    return _loss(
        _OF_PRODUCTS, "linear_cross_entropy", operands, size, targets, implementation, **options
    )


def _loss(
    op: Op,
    name: str,
    operands: dict[str, Any],
    size: int,
    targets: _Targets,
    implementation: Implementation | None,
    /,
    **options: Any,
) -> Array:
    labels, where, smoothing, z_loss = targets
    labels = labels if where is None else jnp.where(where, labels, _IGNORED)
    valid = labels != size
    labels = jnp.where(valid, labels, _IGNORED)
    options["smoothed"] = smoothing is not None
    found = Statistics(*run(op, name, operands | {"labels": labels}, implementation, **options))

    peak = lax.stop_gradient(found.peak)
    gap = peak - found.picked
    if smoothing is not None:
        smoothing = jnp.asarray(smoothing, gap.dtype)
        gap = _times(1 - smoothing, gap) + _times(smoothing, found.shortfall)
    loss = gap + found.log_total
    if z_loss is not None:
        loss += jnp.asarray(z_loss, gap.dtype) * jnp.square(peak + found.log_total)
    return nan_unless(valid, jnp.where(labels != _IGNORED, loss, 0))


def _times(factor: Array, x: Array) -> Array:
    """Multiplies, treating 0 times infinity as 0. An excluded class gives an infinite term."""
    return factor * jnp.where((factor == 0) & jnp.isinf(x), 0, x)
