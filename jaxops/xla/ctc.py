"""The sum over CTC's paths, with the blanks and the labels in arrays of their own.

Each blank then has two predecessors. So does each label, since it can reuse the blank's sum. That
takes two exponentials per label, where the textbook recursion takes six. The backward pass takes
none.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.core.sharding import vary_like
from jaxops.numerics.logsumexp import finite_max, log_sum_exp


class Call(NamedTuple):
    """The reference's operands and options."""

    log_probs: Array
    labels: Array
    lengths: Array
    label_lengths: Array
    blank: int
    saving: bool = False


def unsupported_reason(call: Call) -> str | None:
    """Returns why there is no loop to tune, or None."""
    return "an axis is empty" if 0 in (call.log_probs.size, call.labels.size) else None


def forward(call: Call, smooth: bool = False) -> tuple[Array, ...]:
    """Returns the log-likelihood.

    If `saving`, it adds the share of each sum that comes from its first source: for the blanks and
    for the labels at each step, [T, B, U + 1], and for the end [B].
    """
    (labels, may_skip), add = _places(call), _add_smoothly if smooth else _add
    place, count = jnp.arange(labels.shape[1]), call.label_lengths[:, None]
    emitted = jnp.take_along_axis(call.log_probs, labels[:, None], 2, mode="promise_in_bounds")
    emitted = jnp.where((place < count)[:, None], emitted, -jnp.inf)

    def step(state: tuple[Array, Array], now: Any) -> tuple[Any, Any]:
        (blanks, own), (of_blank, of_labels, valid) = state, now
        arrived, stayed_blank = add(blanks, _earlier(own))
        new, stayed = add(own, jnp.where(may_skip, arrived, blanks))
        new, arrived = new + of_labels, arrived + of_blank
        shift = jnp.where(valid, finite_max(jnp.maximum(arrived, new), axis=1), 0)
        state = jnp.where(valid, arrived - shift, blanks), jnp.where(valid, new - shift, own)
        return state, (shift[:, 0], stayed_blank, stayed)[: 1 + 2 * call.saving]

    nothing = vary_like(jnp.full(labels.shape, -jnp.inf, emitted.dtype), emitted)
    steps = call.log_probs[:, :, call.blank].T[:, :, None], emitted.swapaxes(0, 1), _valid(call)
    (blanks, own), (shifts, *shares) = lax.scan(
        step, (jnp.where(place == 0, 0, nothing), nothing), steps
    )
    rest, in_blank = add(*(jnp.take_along_axis(x, count, 1)[:, 0] for x in (blanks, _earlier(own))))
    return shifts.sum(0) + rest, *shares, *[in_blank] * call.saving


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Sends each state's probability back to its sources, by their shares."""
    (total, *shares, in_blank), (labels, may_skip) = outputs, _places(call)
    d_total = jnp.zeros_like(total) if cotangents[0] is None else cotangents[0]

    def step(state: tuple[Array, Array], now: Any) -> tuple[Any, Any]:
        (blanks, own), (stayed_blank, stayed, valid) = state, now
        moved = own * (1 - stayed)
        arrived = blanks + jnp.where(may_skip, moved, 0)
        old_blanks = arrived * stayed_blank + jnp.where(may_skip, 0, moved)
        old = own * stayed + _later(arrived * (1 - stayed_blank))
        return (jnp.where(valid, old_blanks, blanks), jnp.where(valid, old, own)), state

    at_end = (jnp.arange(labels.shape[1]) == call.label_lengths[:, None]) & (total != -jnp.inf)[
        :, None
    ]
    last = (
        jnp.where(at_end, in_blank[:, None], 0),
        _later(jnp.where(at_end, 1 - in_blank[:, None], 0)),
    )
    _, (blanks, own) = lax.scan(step, last, (*shares, _valid(call)), reverse=True)
    return {"log_probs": _by_class(call, labels, blanks.sum(2), own) * d_total[:, None, None]}


def _by_class(call: Call, labels: Array, blanks: Array, own: Array) -> Array:
    """Adds up the probabilities [T, B] of blanks and [T, B, U + 1] of labels. Rows scatter fast."""
    batch, steps, classes = call.log_probs.shape
    own = own.transpose(1, 2, 0)
    sums = jnp.zeros((batch, classes, steps), own.dtype).at[:, call.blank].set(blanks.T)
    sums = jax.vmap(_add_rows)(sums, labels, own)
    return jnp.where(_valid(call), sums.transpose(2, 0, 1), 0).swapaxes(0, 1)


def _add_rows(sums: Array, numbers: Array, rows: Array) -> Array:
    return sums.at[numbers].add(rows, mode="promise_in_bounds")


def _places(call: Call) -> tuple[Array, Array]:
    """Returns the labels plus one spare, and which may directly follow the previous label."""
    labels = jnp.pad(call.labels, [(0, 0), (0, 1)], constant_values=call.blank)
    return labels, labels != jnp.roll(labels, 1, 1)


def _valid(call: Call) -> Array:
    return (jnp.arange(call.log_probs.shape[1])[:, None] < call.lengths)[:, :, None]


def _add(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns log(exp(a) + exp(b)), and the share of `a` in that sum."""
    top = jnp.maximum(a, b)
    ratio = jnp.exp(jnp.minimum(a, b) - jnp.where(top == -jnp.inf, 0, top))
    return top + jnp.log1p(ratio), jnp.where(a >= b, 1, ratio) / (1 + ratio)


def _add_smoothly(a: Array, b: Array) -> tuple[Array, Array]:
    """Like `_add`, with correct derivatives at ties. No backward pass reads its second result."""
    return log_sum_exp(jnp.stack([a, b]), axis=0), jnp.zeros_like(a)


def _earlier(x: Array) -> Array:
    return jnp.pad(x[:, :-1], [(0, 0), (1, 0)], constant_values=-jnp.inf)


def _later(x: Array) -> Array:
    return jnp.pad(x[:, 1:], [(0, 0), (0, 1)])


PASSES = Passes(
    Call,
    forward,
    backward,
    unsupported_reason,
    differentiable_forward=functools.partial(forward, smooth=True),
)
