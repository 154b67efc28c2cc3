"""`lstm` and `gru`.

Their implementations take `x` [B, T, M], an optional mask `valid` [B, T], the state `h` and an
LSTM's `c` [B, D], and the weights by name, all in one dtype. The options are the `cell` ("lstm" or
a GRU's convention), the names of its `activations`, and `reverse`. An LSTM may have a `projection`
[D, P], and `h` is then [B, P]. The valid steps are a prefix of each sequence.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import accumulation_dtype, as_floating, check_broadcasts_to, static_flag
from jaxops.core.backends import Implementation, Passes
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op, Saving
from jaxops.core.tracing import compiled
from jaxops.numerics.moments import masked
from jaxops.ops.recurrent.weights import GRUWeights, LSTMWeights, checked_gru, checked_lstm
from jaxops.ops.sequence_batch import as_lengths, as_sequences, over_batch, within_lengths
from jaxops.reference import recurrent as reference
from jaxops.xla import recurrent as xla

_WEIGHTS = {"weight_x": 2, "weight_h": 2, "bias": 1, "peephole": 1, "candidate_bias": 1}  # Ranks.


def _layout(cell: str, saving: bool = False) -> Layout:
    sequences, state, by_step = ("batch", None, None), ("batch", None), (None, "batch", None)
    operands = {"x": sequences, "valid": state, "h": state, "c": state, "projection": (None, None)}
    outputs = [sequences, state, state] if cell == "lstm" else [sequences, state]
    # An LSTM saves two states and one stage of gates; a GRU one state and two stages.
    saved = [by_step] * 3 if saving else []
    return operands | {name: (None,) * rank for name, rank in _WEIGHTS.items()}, outputs + saved


def _llvm() -> Passes[Any]:
    from jaxops.llvm.recurrent import layer

    return layer.PASSES


_OP = Op(
    reference.layer,
    _layout,
    {"llvm": _llvm, "xla": xla.PASSES},
    loops_over_batch=True,
    saving=Saving({"saving": True}, lambda outputs: outputs[:-3]),
)


class LSTMResult(NamedTuple):
    """The hidden state of every step, and (h_last, c_last) as `initial_state` takes them."""

    hidden: Array
    state: tuple[Array, Array]


class GRUResult(NamedTuple):
    """The hidden state at every step, and the state after the last valid step."""

    hidden: Array
    h_last: Array


@accepts_foreign
def lstm(
    x: ArrayLike,
    weights: LSTMWeights,
    *,
    lengths: ArrayLike | None = None,
    initial_state: tuple[ArrayLike, ArrayLike] | None = None,
    reverse: bool = False,
    implementation: Implementation | None = None,
) -> LSTMResult:
    """Runs one LSTM layer over padded sequences.

    With the weights' activations G, A and C for gates, candidate and cell, and their peepholes p,
    a step is:

        zc, zi, zf, zo = x @ weight_x + h @ weight_h + bias
        c = A(zc) * G(zi + pi * c) + c * G(zf + pf * c)
        h = C(c) * G(zo + po * c)

    The state is carried in at least float32, and results have the dtype of `x`. The last state
    keeps the dtype of a wider `initial_state`, so that a stream can be run one step at a time.

    Args:
        x: [..., T, M].
        weights: see `LSTMWeights`.
        lengths: [...]. Steps past the length output 0 and have no effect, even if they hold NaN.
        initial_state: (h, c), each broadcast to [..., D]. Zeros by default.
        reverse: whether to run each sequence backward from its own last step. Outputs stay at their
            inputs' positions.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `hidden` [..., T, D], and `state`, the pair (h_last, c_last) after the last step taken.
        For length 0 that is the initial state.

    Example:
        >>> weights = jaxops.LSTMWeights.init(jax.random.key(0), 3, 5)
        >>> hidden, (h, c) = jaxops.lstm(jnp.ones((2, 4, 3)), weights, lengths=[4, 2])
        >>> hidden.shape, bool((hidden[1, 1] == h[1]).all())
        ((2, 4, 5), True)
    """
    weights = checked_lstm(weights)
    if initial_state is not None and not (
        isinstance(initial_state, tuple | list) and len(initial_state) == 2
    ):
        raise TypeError(
            f"initial_state must be a pair (h, c), got {type(initial_state).__name__}; "
            "pass the state that lstm returned, or None for zeros"
        )
    reverse = static_flag(reverse, "reverse")
    operands = _read(x, weights, lengths, initial_state or (None, None))
    hidden, h, c = run_layer(*operands, reverse=reverse, implementation=implementation)
    return LSTMResult(hidden, (h, c))


@accepts_foreign
def gru(
    x: ArrayLike,
    weights: GRUWeights,
    *,
    lengths: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
    implementation: Implementation | None = None,
) -> GRUResult:
    """Runs one GRU layer over padded sequences.

    With the weights' activations G and A for gates and candidate, and the blocks Wu, Wr and Ws of
    `weight_h`, a step is:

        zu, zr, zs = x @ weight_x + bias
        u, r = G(zu + h @ Wu), G(zr + h @ Wr)

        "torch":          s = A(zs + r * (h @ Ws + candidate_bias));  h = u * h + (1 - u) * s
        "paddle":         s = A(zs + (r * h) @ Ws);                   h = u * s + (1 - u) * h
        "paddle_origin":  s = A(zs + (r * h) @ Ws);                   h = u * h + (1 - u) * s

    The state is carried in at least float32, and results have the dtype of `x`. The last state
    keeps the dtype of a wider `initial_state`, so that a stream can be run one step at a time.

    Args:
        x: [..., T, M].
        weights: see `GRUWeights`. They carry the convention.
        lengths: [...]. Steps past the length output 0 and have no effect, even if they hold NaN.
        initial_state: broadcast to [..., D]. Zeros by default.
        reverse: whether to run each sequence backward from its own last step. Outputs stay at their
            inputs' positions.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `hidden` [..., T, D], and `h_last` [..., D], the state after the last step taken. For
        length 0 that is the initial state.

    Example:
        >>> weights = jaxops.GRUWeights.init(jax.random.key(0), 3, 5)
        >>> hidden, h_last = jaxops.gru(jnp.ones((4, 3)), weights, reverse=True)
        >>> hidden.shape, bool((hidden[0] == h_last).all())
        ((4, 5), True)
    """
    reverse = static_flag(reverse, "reverse")
    operands = _read(x, checked_gru(weights), lengths, (initial_state,))
    return GRUResult(*run_layer(*operands, reverse=reverse, implementation=implementation))


def _read(
    x: Any, weights: LSTMWeights | GRUWeights, lengths: Any, state: Sequence[Any]
) -> tuple[Array, Any, Any, tuple[Array | None, ...]]:
    x = as_sequences(x, "x", "[..., T, M]")
    batch, (steps, features) = x.shape[:-2], x.shape[-2:]
    if features != len(weights.weight_x):
        raise ValueError(
            f"x must have shape [..., T, {len(weights.weight_x)}] to match the weights' input "
            f"size, got {x.shape}"
        )
    state = tuple(None if s is None else as_floating(s, "initial_state") for s in state)
    for s in jax.tree.leaves(state):
        check_broadcasts_to(s.shape, (*batch, len(weights.weight_h)), "initial_state", "[..., D]")
    return x, weights, as_lengths(lengths, batch, steps), state


@compiled
def run_layer(
    x: Array,
    weights: Any,
    lengths: Array | None,
    state: tuple[Array | None, ...],
    projection: Array | None = None,
    *,
    reverse: bool,
    implementation: Implementation | None,
) -> Sequence[Array]:
    """Takes checked arguments. Returns the hidden states, and then the last state."""
    batch, steps = x.shape[:-2], x.shape[-2]
    dtype = accumulation_dtype(*(a.dtype for a in jax.tree.leaves((x, weights, state))))
    result_dtypes = [x.dtype, *(x.dtype if s is None else jnp.result_type(x, s) for s in state)]
    is_lstm = isinstance(weights, LSTMWeights)

    def rows(batched: Any, shared: Any) -> list[Array]:
        (x, lengths, state), (weights, projection) = batched, shared
        valid = None if lengths is None else within_lengths(lengths, steps)
        # A NaN in the padding would reach the weights' gradient.
        numbers: dict[str, Any] = {"x": masked(x, None if valid is None else valid[..., None])}
        numbers |= zip("hc", state, strict=False)
        numbers |= {name: getattr(weights, name, None) for name in _WEIGHTS}
        numbers["projection"] = projection
        results = dispatch.run(
            _OP,
            "lstm" if is_lstm else "gru",
            {name: a if a is None else a.astype(dtype) for name, a in numbers.items()}
            | {"valid": valid},
            implementation,
            cell="lstm" if is_lstm else weights.convention,
            activations=(
                weights.act_gate,
                weights.act_cand,
                *([weights.act_cell] if is_lstm else []),
            ),
            reverse=reverse,
        )
        return [y.astype(to) for y, to in zip(results, result_dtypes, strict=True)]

    sizes = len(weights.weight_h), weights.weight_h.shape[1] // 4  # of h, and of an LSTM's c
    state = tuple(
        jnp.broadcast_to(jnp.zeros((), dtype) if s is None else s, (*batch, size))
        for s, size in zip(state, sizes, strict=False)
    )
    lengths = None if lengths is None else jnp.broadcast_to(lengths, batch)
    return over_batch(
        rows, batch, (x, lengths, state), (weights, projection), num_results=1 + len(state)
    )
