"""Connectionist temporal classification: the loss, forced alignment and greedy decoding."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import (
    accumulation_dtype,
    as_positions,
    check_broadcasts_to,
    clamp_positions,
    is_concrete,
    static_flag,
    static_int,
)
from jaxops.core.backends import Implementation
from jaxops.core.casts import nan_unless
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Op, Saving
from jaxops.core.sharding import vary_like
from jaxops.core.tracing import compiled_inline
from jaxops.numerics import reductions
from jaxops.ops.reductions.canonical import reduce
from jaxops.ops.sequence_batch import (
    allowing_gathers,
    as_lengths,
    as_sequences,
    over_batch,
    within_lengths,
)
from jaxops.ops.softmax import log_softmax
from jaxops.reference import ctc as reference
from jaxops.xla import ctc as xla

_ROWS, _STEPS, _SAVED = ("batch",), ("batch", None), (None, "batch", None)
_OPERANDS = {
    "log_probs": (*_STEPS, None),
    "labels": _STEPS,
    "lengths": _ROWS,
    "label_lengths": _ROWS,
}


def _kernels() -> Any:
    return importlib.import_module("jaxops.llvm.ctc")


_LIKELIHOOD = Op(
    reference.log_likelihood,
    lambda saving=False: (_OPERANDS, [_ROWS, *[_SAVED, _SAVED, _ROWS] * saving]),
    {"llvm": lambda: _kernels().LIKELIHOOD, "xla": xla.PASSES},
    saving=Saving({"saving": True}, lambda outputs: outputs[:1]),
)
_BEST_PATH = Op(
    reference.best_path,
    lambda: (_OPERANDS, [_STEPS, _ROWS]),
    {"llvm": lambda: _kernels().BEST_PATH},
)


class CTCAlignResult(NamedTuple):
    """The class of each step on the best path, and that path's log-probability."""

    classes: Array
    log_probability: Array


class CTCDecodeResult(NamedTuple):
    """The decoded labels, padded with -1, and their count."""

    labels: Array
    count: Array  # type: ignore[assignment]


class _Batch(NamedTuple):
    logits: Array
    lengths: Any
    labels: Any
    label_lengths: Any


@accepts_foreign
def ctc_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the negative log-probability of the labels, summed over all their alignments.

    Args:
        logits: [..., T, C]. The op applies log-softmax, so log-probabilities are also accepted.
        labels: integers [..., U]. A label that is the blank or out of range raises an error if it
            is concrete, and gives NaN if it is traced.
        lengths: [...]. Later steps have no effect, even if they hold NaN.
        label_lengths: [...]. Later labels may be anything.
        blank: the class of the blank. A negative one counts from the end.
        zero_infinity: whether labels that cannot be aligned within the sequence have a loss of 0
            instead of inf. Their gradient is zero either way.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        [...], at least float32. Nothing is averaged.

    Example:
        Three of the four paths over two steps give one label, and none gives it twice:

        >>> loss = jaxops.ctc_loss(jnp.zeros((2, 2, 2)), [1, 1], label_lengths=[1, 2])
        >>> print(*(round(p, 3) for p in jnp.exp(-loss).tolist()))
        0.75 0.0
    """
    batch, blank = _read(logits, lengths, blank)
    batch = _with_labels(batch, labels, label_lengths, blank)
    task = _finite_loss if static_flag(zero_infinity, "zero_infinity") else _loss
    return _ctc(batch, task=task, blank=blank, implementation=implementation)[0]


@accepts_foreign
def ctc_align(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    label_lengths: ArrayLike | None = None,
    blank: int = 0,
    implementation: Implementation | None = None,
) -> CTCAlignResult:
    """Finds the likeliest alignment of the labels. The arguments are as in `ctc_loss`.

    It needs at most two bytes for each pair of a step and a label.

    Returns:
        `classes` [..., T], -1 at padded steps, and their `log_probability` [...], at least float32.
        If the labels cannot be aligned, all classes are -1 and the log-probability is -inf.

    Example:
        >>> jaxops.ctc_align(jnp.zeros((4, 3)), [2, 2], lengths=3).classes.tolist()
        [2, 0, 2, -1]
    """
    batch, blank = _read(logits, lengths, blank)
    batch = _with_labels(batch, labels, label_lengths, blank)
    return CTCAlignResult(*_ctc(batch, task=_align, blank=blank, implementation=implementation))


@accepts_foreign
def ctc_decode(
    logits: ArrayLike,
    *,
    lengths: ArrayLike | None = None,
    blank: int = 0,
    implementation: Implementation | None = None,
) -> CTCDecodeResult:
    """Decodes greedily: takes each step's likeliest class, merges repeats, and drops blanks.

    The arguments are as in `ctc_loss`.

    Returns:
        `labels` [..., T], padded with -1, and their `count` [...].

    Example:
        >>> labels, count = jaxops.ctc_decode(jnp.eye(3)[jnp.array([2, 2, 0, 2, 1])])
        >>> labels.tolist(), int(count)
        ([2, 2, 1, -1, -1], 3)
    """
    batch, blank = _read(logits, lengths, blank)
    return CTCDecodeResult(*_ctc(batch, task=_decode, blank=blank, implementation=implementation))


def _read(logits: Any, lengths: Any, blank: Any) -> tuple[_Batch, int]:
    logits, blank = as_sequences(logits, "logits", "[..., T, C]"), static_int(blank, "blank")
    *batch, steps, classes = logits.shape
    if not -classes <= blank < classes:
        raise ValueError(f"blank must be one of the {classes} classes of the logits, got {blank}")
    return _Batch(logits, as_lengths(lengths, tuple(batch), steps), None, None), blank % classes


def _with_labels(batch: _Batch, labels: Any, counts: Any, blank: int) -> _Batch:
    labels, (*axes, _, classes) = as_positions(labels, "labels"), batch.logits.shape
    if labels.ndim == 0:
        raise ValueError("labels must have shape [..., U], got a scalar; pass [label]")
    check_broadcasts_to(labels.shape[:-1], axes, "labels", "the batch axes, before its own last,")
    if counts is not None:
        counts = as_positions(counts, "label_lengths", low=0, high=labels.shape[-1])
        check_broadcasts_to(counts.shape, axes, "label_lengths", "the batch axes")
    if is_concrete((labels, counts)):
        used = counts is None or np.arange(labels.shape[-1]) < counts[..., None]
        wrong = used & ((labels < 0) | (labels >= classes) | (labels == blank))
        if wrong.any():
            raise ValueError(
                f"labels must be between 0 and {classes - 1}, and not the blank {blank}, got "
                f"{np.broadcast_to(labels, wrong.shape)[wrong][0]}; leave padding out with "
                "label_lengths"
            )
    return batch._replace(labels=labels, label_lengths=counts)


@compiled_inline
def _ctc(
    batch: _Batch,
    *,
    task: Callable[[_Batch, int, Implementation | None], Sequence[Array]],
    blank: int,
    implementation: Implementation | None,
) -> Sequence[Array]:
    """Runs `task` on one batch axis, with all lengths given and in range."""
    logits, lengths, labels, counts = batch
    axes, steps = logits.shape[:-2], logits.shape[-2]

    def for_each(lengths: Array | None, most: int) -> Array:
        known = (
            jnp.asarray(most, jnp.int32) if lengths is None else clamp_positions(lengths, 0, most)
        )
        return jnp.broadcast_to(known, axes)

    if labels is not None:
        counts, shape = for_each(counts, labels.shape[-1]), (*axes, labels.shape[-1])
        labels = jnp.broadcast_to(clamp_positions(labels, -1, logits.shape[-1]), shape)
    return over_batch(
        allowing_gathers(lambda rows, _: task(vary_like(rows), blank, implementation)),
        axes,
        _Batch(logits, for_each(lengths, steps), labels, counts),
        (),
        num_results=2 if task in (_align, _decode) else 1,
    )


def _operands(
    batch: _Batch, blank: int, implementation: Implementation | None
) -> tuple[dict[str, Array], Array]:
    """Returns the operands with their padding sanitized, and whether all labels were valid."""
    logits, lengths, labels, counts = batch
    logits = logits.astype(accumulation_dtype(logits.dtype))
    logits = jnp.where(within_lengths(lengths, logits.shape[1])[:, :, None], logits, 0)
    used = within_lengths(counts, labels.shape[1])
    right = (labels >= 0) & (labels < logits.shape[2]) & (labels != blank)
    # An explicit request for a kernel applies to CTC only. The softmax may have no kernel for this
    # shape.
    log_probs = log_softmax(
        logits, implementation=None if implementation == "llvm" else implementation
    )
    operands = {"log_probs": log_probs, "labels": jnp.where(used & right, labels, blank)}
    return operands | {"lengths": lengths, "label_lengths": counts}, (right | ~used).all(1)


def _loss(batch: _Batch, blank: int, implementation: Implementation | None) -> list[Array]:
    operands, right = _operands(batch, blank, implementation)
    (total,) = dispatch.run(_LIKELIHOOD, "ctc_loss", operands, implementation, blank=blank)
    return [nan_unless(right, 0 - total)]


def _finite_loss(batch: _Batch, blank: int, implementation: Implementation | None) -> list[Array]:
    (loss,) = _loss(batch, blank, implementation)
    return [jnp.where(loss == jnp.inf, 0, loss)]


def _align(batch: _Batch, blank: int, implementation: Implementation | None) -> list[Array]:
    operands, right = _operands(batch, blank, implementation)
    fixed = lax.stop_gradient(operands)
    classes, found = dispatch.run(_BEST_PATH, "ctc_align", fixed, implementation, blank=blank)
    used = within_lengths(batch.lengths, classes.shape[1]) & (found & right)[:, None]
    terms = jnp.take_along_axis(operands["log_probs"], classes[:, :, None], 2)[:, :, 0]
    score = jnp.where(found, jnp.where(used, terms, 0).sum(1), -jnp.inf)
    return [jnp.where(used, classes, -1).astype(int), nan_unless(right, score)]


def _decode(batch: _Batch, blank: int, implementation: Implementation | None) -> list[Array]:
    logits = lax.stop_gradient(batch.logits)
    _, best = reduce(
        logits,
        None,
        name="ctc_decode",
        reduction=reductions.MAX,
        axes=(2,),
        keepdims=False,
        dtype=logits.dtype,
        index_dtype=jax.dtypes.result_type(int),
        implementation=implementation,
    )
    previous, steps = jnp.pad(best, [(0, 0), (1, 0)], constant_values=blank)[:, :-1], best.shape[1]
    kept = (best != blank) & (best != previous) & within_lengths(batch.lengths, steps)
    places = jnp.where(kept, jnp.cumsum(kept, 1) - 1, steps)

    def moved(best: Array, places: Array) -> Array:
        return jnp.full_like(best, -1).at[places].set(best, mode="drop")

    return [jax.vmap(moved)(best, places), kept.sum(1)]
