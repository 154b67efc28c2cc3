"""`lstm` and `gru`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core.arguments import accumulation_dtype, as_floating, check_broadcasts_to, static_flag
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled
from jaxops.ops.recurrent.cells import ACTIVATIONS, gru_reset, gru_update, lstm_cell
from jaxops.ops.recurrent.weights import GRUWeights, LSTMWeights, checked_gru, checked_lstm
from jaxops.ops.sequence_batch import as_lengths, as_sequences, over_batch, within_lengths
from jaxops.xla.recurrent import Arrays, Cell, Stage, run_cell


class LSTMResult(NamedTuple):
    """The hidden state of every step, and (h_last, c_last) as `initial_state` takes them."""

    hidden: Array
    state: tuple[Array, Array]


class GRUResult(NamedTuple):
    """The hidden state of every step, and of the last one taken."""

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
) -> LSTMResult:
    """Runs one LSTM layer over padded sequences.

    With the weights' activations G, A and C for gates, candidate and cell, and their peepholes p,
    a step is:

        zc, zi, zf, zo = x @ weight_x + h @ weight_h + bias
        c = A(zc) * G(zi + pi * c) + c * G(zf + pf * c)
        h = C(c) * G(zo + po * c)

    The state is carried in at least float32, and results have the type of `x`.

    Args:
        x: [..., T, M].
        weights: see `LSTMWeights`.
        lengths: [...]. Later steps give 0 and have no effect, even if they hold NaN.
        initial_state: (h, c), each broadcast to [..., D]. Zeros by default.
        reverse: walk each sequence from its own last step. Outputs stay at their inputs' places.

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
    hidden, h, c = _layer(*operands, describe=_describe_lstm, reverse=reverse)
    return LSTMResult(hidden, (h, c))


@accepts_foreign
def gru(
    x: ArrayLike,
    weights: GRUWeights,
    *,
    lengths: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    reverse: bool = False,
) -> GRUResult:
    """Runs one GRU layer over padded sequences.

    With the weights' activations G and A for gates and candidate, and the blocks Wu, Wr and Ws of
    `weight_h`, a step is:

        zu, zr, zs = x @ weight_x + bias
        u, r = G(zu + h @ Wu), G(zr + h @ Wr)

        "torch":          s = A(zs + r * (h @ Ws + candidate_bias));  h = u * h + (1 - u) * s
        "paddle":         s = A(zs + (r * h) @ Ws);                   h = u * s + (1 - u) * h
        "paddle_origin":  s = A(zs + (r * h) @ Ws);                   h = u * h + (1 - u) * s

    The state is carried in at least float32, and results have the type of `x`.

    Args:
        x: [..., T, M].
        weights: see `GRUWeights`. They carry the convention.
        lengths: [...]. Later steps give 0 and have no effect, even if they hold NaN.
        initial_state: broadcast to [..., D]. Zeros by default.
        reverse: walk each sequence from its own last step. Outputs stay at their inputs' places.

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
    return GRUResult(*_layer(*operands, describe=_describe_gru, reverse=reverse))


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
def _layer(
    x: Array,
    weights: Any,
    lengths: Array | None,
    state: tuple[Array | None, ...],
    *,
    describe: Callable[[Any], tuple[Cell, Sequence[Stage], Arrays]],
    reverse: bool,
) -> Sequence[Array]:
    batch, steps = x.shape[:-2], x.shape[-2]
    dtype = accumulation_dtype(*(a.dtype for a in jax.tree.leaves((x, weights, state))))

    def rows(batched: Any, weights: Any) -> list[Array]:
        x, lengths, state = batched
        valid = None if lengths is None else within_lengths(lengths, steps)
        wide = jax.tree.map(lambda a: a.astype(dtype), (x, state, weights))
        results = run_cell(*describe(wide[2]), wide[0], wide[1], valid, reverse=reverse)
        return [y.astype(x.dtype) for y in results]

    shape = (*batch, len(weights.weight_h))
    state = tuple(jnp.broadcast_to(jnp.zeros((), dtype) if s is None else s, shape) for s in state)
    lengths = None if lengths is None else jnp.broadcast_to(lengths, batch)
    return over_batch(rows, batch, (x, lengths, state), weights, num_results=1 + len(state))


def _describe_lstm(weights: LSTMWeights) -> tuple[Cell, Sequence[Stage], Arrays]:
    acts = [ACTIVATIONS[name] for name in (weights.act_gate, weights.act_cand, weights.act_cell)]

    def update(gates: Arrays, state: Arrays, peepholes: Arrays) -> Arrays:
        c, h = lstm_cell(gates, state[1], peepholes, *acts)
        return h, c

    peepholes = () if weights.peephole is None else tuple(jnp.split(weights.peephole, 3))
    return Cell(update), [Stage(weights.weight_x, weights.weight_h, weights.bias)], peepholes


def _describe_gru(weights: GRUWeights) -> tuple[Cell, Sequence[Stage], Arrays]:
    act_gate, act_cand = ACTIVATIONS[weights.act_gate], ACTIVATIONS[weights.act_cand]
    gate_keeps_state = weights.convention != "paddle"

    def update(gates: Arrays, state: Arrays, _: Arrays) -> Arrays:
        return (gru_update(gates[0], gates[2], state[0], act_gate, act_cand, gate_keeps_state),)

    def reset_state(gates: Arrays, h: Array) -> Array:
        return gru_reset(gates[1], h, act_gate) if gates else h

    def reset_product(gates: Arrays, state: Arrays, biases: Arrays) -> Arrays:
        xu, xr, xs, hu, hr, hs = gates
        candidate = xs + gru_reset(xr + hr, sum(biases, hs), act_gate)
        return update((xu + hu, xr + hr, candidate), state, ())

    if weights.convention == "torch":
        stages = [Stage(weights.weight_x, None, weights.bias), Stage(None, weights.weight_h, None)]
        return Cell(reset_product), stages, tuple(jax.tree.leaves(weights.candidate_bias))
    # Paddle's candidate needs the reset gate before its product, so it is a later stage.
    whole, edge = Stage(weights.weight_x, weights.weight_h, weights.bias), 2 * len(weights.weight_h)
    of_gates = jax.tree.map(lambda w: w[..., :edge], whole)
    of_candidate = jax.tree.map(lambda w: w[..., edge:], whole)
    return Cell(update, reset_state), [of_gates, of_candidate], ()
