"""Packs documents into rows, and takes a step of training on them."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from examples.lm.checkpoints import Model
from examples.lm.models import Network, Weights, head

IGNORED = -100
# A layer's activations are held for so many tokens at a time: enough for efficient products.
_TOKENS_AT_ONCE = 2048


class Batch(NamedTuple):
    """Each is `[rows, length]`. A token's label is the next one in its document."""

    tokens: Any
    labels: Any
    positions: Any
    segment_ids: Any


class Parameters(NamedTuple):
    """A model's weights in float32. The layers' are stacked, for a scan."""

    weights: Weights
    layers: Weights


def parameters_of(model: Model) -> Parameters:
    """Returns a copy, which a step may overwrite."""
    layers = jax.tree.map(lambda *xs: np.stack(xs), *model.layers)
    return jax.tree.map(lambda x: jnp.array(x, jnp.float32), Parameters(model.weights, layers))


def with_parameters(model: Model, parameters: Parameters) -> Model:
    """Returns the model with these parameters as its weights."""
    layers = [{k: x[i] for k, x in parameters.layers.items()} for i in range(len(model.layers))]
    return model._replace(weights=parameters.weights, layers=layers)


def pack(documents: Sequence[Sequence[int]], length: int) -> Batch:
    """Lays the documents end to end. One that passes a row's end starts anew in the next row."""
    documents = [ids for ids in documents if len(ids) > 1]
    if not documents:
        raise ValueError("there is no text to train on")

    def rows(parts: Sequence[Any], fill: int) -> np.ndarray:
        flat = np.concatenate(parts).astype(np.int32)
        return np.pad(flat, (0, -len(flat) % length), constant_values=fill).reshape(-1, length)

    ids = rows([np.full(len(d) - 1, i) for i, d in enumerate(documents)], len(documents))
    starts = np.where(np.diff(ids, prepend=-1) != 0, np.arange(length), 0)
    positions = (np.arange(length) - np.maximum.accumulate(starts, axis=1)).astype(np.int32)
    tokens, labels = rows([d[:-1] for d in documents], 0), rows([d[1:] for d in documents], IGNORED)
    return Batch(tokens, labels, positions, ids)


def batches(packed: Batch, rows: int, seed: int = 0) -> Iterator[Batch]:
    """Yields batches without end, in a new order on each pass."""
    rng, order = np.random.default_rng(seed), np.zeros(0, int)
    while True:
        while len(order) < rows:
            order = np.concatenate([order, rng.permutation(len(packed.tokens))])
        yield Batch(*(x[order[:rows]] for x in packed))
        order = order[rows:]


def mean_loss(network: Network, parameters: Parameters, batch: Batch) -> Array:
    """Keeps only each layer's input for the backward pass."""
    ops, w, (rows, length) = network.ops, parameters.weights, batch.tokens.shape
    most = max(_TOKENS_AT_ONCE // length, 1)
    group = max(n for n in range(1, most + 1) if rows % n == 0)
    batch = Batch(*(x.reshape(-1, group, length) for x in batch))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def on_group(own: Weights, x: Array, part: Batch) -> Array:
        def attend(query: Array, key: Array, value: Array, scale: Array | None) -> Array:
            # A checkpoint's scale is a setting, and is not learnt.
            options = {"scale": lax.stop_gradient(scale), "segment_ids": part.segment_ids}
            return ops.dot_product_attention(query, key, value, is_causal=True, **options)

        return network.layer(own, x, part.positions, attend)

    def layer(x: Array, own: Weights) -> tuple[Array, None]:
        return lax.map(lambda xs: on_group(own, *xs), (x, batch)), None

    x, _ = lax.scan(layer, network.embed(w, batch.tokens, batch.positions), parameters.layers)
    losses = ops.linear_cross_entropy(network.norm(w, "norm", x), head(w), batch.labels)
    return losses.sum() / (batch.labels != IGNORED).sum()


def make_optimizer(learning_rate: float) -> Any:
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(learning_rate))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def step(network: Network, optimizer: Any, state: Any, batch: Batch) -> tuple[Any, Array]:
    """Takes the parameters with the optimizer's state. Returns their new values, and the loss."""
    parameters, moments = state
    loss, gradients = jax.value_and_grad(mean_loss, 1)(network, parameters, batch)
    updates, moments = optimizer.update(gradients, moments)
    return (optax.apply_updates(parameters, updates), moments), loss
