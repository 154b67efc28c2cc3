"""Several recurrent layers, in one or both directions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core.arguments import as_floating, check_broadcasts_to, read_dropout
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled
from jaxops.numerics import dropout
from jaxops.ops.recurrent.layers import run_layer
from jaxops.ops.recurrent.stack_weights import RNNWeights
from jaxops.ops.recurrent.weights import GRUWeights, LSTMWeights, add_biases, gru_biases
from jaxops.ops.sequence_batch import as_lengths, as_sequences


class RNNResult(NamedTuple):
    """The last layer's hidden state at every step, and the state as `initial_state` takes it."""

    hidden: Array
    state: Any


@accepts_foreign
def rnn(
    x: ArrayLike,
    weights: RNNWeights,
    *,
    lengths: ArrayLike | None = None,
    initial_state: Any = None,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    implementation: Implementation | None = None,
) -> RNNResult:
    """Runs a multi-layer LSTM or GRU, like PyTorch's modules with `batch_first=True`.

    Args:
        x: [..., T, I].
        weights: see `RNNWeights`.
        lengths: as in `lstm`. The results match those for a PyTorch packed sequence.
        initial_state: (h, c) for an LSTM and h for a GRU, each broadcast to
            [layers * directions, ..., D]. With a projection h is narrower. Zeros by default.
        dropout_rate: the dropout rate on the output of every layer except the last.
        dropout_key: a PRNG key, required for dropout.
        implementation: as in `lstm`.

    Returns:
        `hidden` [..., T, directions * D], and the last `state`.

    Example:
        >>> weights = jaxops.RNNWeights.init(jax.random.key(0), "lstm", 3, 5, num_layers=2)
        >>> hidden, (h, c) = jaxops.rnn(jnp.ones((7, 4, 3)), weights)
        >>> hidden.shape, h.shape
        ((7, 4, 5), (2, 7, 5))
    """
    if not isinstance(weights, RNNWeights):
        raise TypeError(
            f"weights must be RNNWeights, got {type(weights).__name__}; build them with "
            "RNNWeights.init or from_torch"
        )
    x, first = as_sequences(x, "x", "[..., T, I]"), weights.layers[0][0]
    if x.shape[-1] != len(first["weight_ih"]):
        raise ValueError(
            f"x must have shape [..., T, {len(first['weight_ih'])}] to match the weights' input "
            f"size, got {x.shape}"
        )
    rate, key = read_dropout(dropout_rate, dropout_key)
    state = _read_state(initial_state, weights, x.shape[:-2])
    lengths = as_lengths(lengths, x.shape[:-2], x.shape[-2])
    return _rnn(x, weights, lengths, state, key, rate=rate, implementation=implementation)


def _read_state(state: Any, weights: RNNWeights, batch: tuple[int, ...]) -> list[Array | None]:
    width, gates = weights.layers[0][0]["weight_hh"].shape
    sizes = [width, gates // 4] if weights.cell == "lstm" else [width]
    if state is None:
        return [None] * len(sizes)
    if weights.cell == "lstm" and not (isinstance(state, tuple | list) and len(state) == 2):
        raise TypeError(
            f"initial_state must be a pair (h, c), got {type(state).__name__}; pass the state that "
            "rnn returned, or None for zeros"
        )
    count, arrays = sum(map(len, weights.layers)), list[Array | None]()
    for given, size in zip(state if weights.cell == "lstm" else [state], sizes, strict=True):
        given, shape = as_floating(given, "initial_state"), (count, *batch, size)
        check_broadcasts_to(given.shape, shape, "initial_state", "[layers * directions, ..., D]")
        arrays.append(jnp.broadcast_to(given, shape))
    return arrays


@compiled
def _rnn(
    x: Array,
    weights: RNNWeights,
    lengths: Any,
    state: list[Array | None],
    key: Array | None,
    *,
    rate: float,
    implementation: Implementation | None,
) -> RNNResult:
    last: list[Any] = []
    for i, layer in enumerate(weights.layers):
        if i and rate and key is not None:
            keep = jax.random.bernoulli(jax.random.fold_in(key, i), 1 - rate, x.shape)
            x = dropout.drop(x, keep, rate).astype(x.dtype)
        outputs = []
        for reverse, own in enumerate(layer):
            hidden, *new = run_layer(
                x,
                _one_layer(weights.cell, own),
                lengths,
                tuple(s if s is None else s[len(last)] for s in state),
                own.get("weight_hr"),
                reverse=bool(reverse),
                implementation=implementation,
            )
            outputs.append(hidden)
            last.append(new)
        x = jnp.concatenate(outputs, -1)
    stacked = tuple(map(jnp.stack, zip(*last, strict=True)))
    return RNNResult(x, stacked if weights.cell == "lstm" else stacked[0])


def _one_layer(cell: str, own: dict[str, Array]) -> LSTMWeights | GRUWeights:
    # They are added in float32, since PyTorch never rounds their sum.
    biases = [
        own[n].astype(jnp.promote_types(own[n].dtype, jnp.float32)) if n in own else None
        for n in ("bias_ih", "bias_hh")
    ]
    if cell == "lstm":
        return LSTMWeights(own["weight_ih"], own["weight_hh"], add_biases(*biases))
    return GRUWeights(own["weight_ih"], own["weight_hh"], *gru_biases(*biases))
