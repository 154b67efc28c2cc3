"""GPT-2 and Llama on jaxops, for the examples to share. `checkpoints.load` gives their weights.

A network is static, and holds no arrays. The weights keep the type that they were stored in, and
the arithmetic is float32. Attention is left to the caller, who may keep a cache.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops

Weights = dict[str, Array]
# Takes a layer's query, key and value for the new tokens, and its scale if that is not the usual
# one. It attends over all tokens so far.
Attend = Callable[[Array, Array, Array, Array | None], Array]

# By their names in a config.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_pytorch_tanh"], jax.nn.gelu),
    **dict.fromkeys(["silu", "swish"], jax.nn.silu),
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
}


def _dense(w: Weights, name: str, x: Array) -> Array:
    return jaxops.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def _head(w: Weights, x: Array) -> Array:
    """A tied model reads its logits off the embedding."""
    return jaxops.linear(x, w.get("head.weight", w["tokens.weight"]))


class Gpt2(NamedTuple):
    """GPT-2: learned positions, layer norm, and one hidden layer."""

    key_heads: int
    head_size: int
    epsilon: float
    activation: str

    def embed(self, w: Weights, tokens: Array, positions: Array) -> Array:
        return _rows(w["tokens.weight"], tokens) + _rows(w["positions.weight"], positions)

    def layer(self, w: Weights, x: Array, positions: Array, attend: Attend) -> Array:
        heads = _dense(w, "qkv", self._norm(w, "attention_norm", x))
        q, k, v = jnp.split(heads.reshape(*x.shape[:2], -1, self.head_size), 3, axis=2)
        x += _dense(w, "out", attend(q, k, v, w.get("scale")).reshape(x.shape))
        hidden = _dense(w, "up", self._norm(w, "mlp_norm", x))
        return x + _dense(w, "down", ACTIVATIONS[self.activation](hidden))

    def logits(self, w: Weights, x: Array) -> Array:
        return _head(w, self._norm(w, "norm", x))

    def _norm(self, w: Weights, name: str, x: Array) -> Array:
        return jaxops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"], epsilon=self.epsilon)


class Llama(NamedTuple):
    """Llama: rotary positions, RMS norm, grouped heads, and a gated hidden layer."""

    key_heads: int
    head_size: int
    epsilon: float
    activation: str
    frequencies: tuple[float, ...]
    attention_factor: float

    def embed(self, w: Weights, tokens: Array, positions: Array) -> Array:
        return _rows(w["tokens.weight"], tokens)

    def layer(self, w: Weights, x: Array, positions: Array, attend: Attend) -> Array:
        heads = _dense(w, "qkv", self._norm(w, "attention_norm", x))
        qk, v = self._split_last(heads.reshape(*x.shape[:2], -1, self.head_size))
        rotation = jaxops.RopeFrequencies(np.array(self.frequencies), self.attention_factor)
        q, k = self._split_last(jaxops.rope(qk, positions, frequencies=rotation))
        x += _dense(w, "out", attend(q, k, v, None).reshape(*x.shape[:2], -1))
        gate, hidden = jnp.split(_dense(w, "up", self._norm(w, "mlp_norm", x)), 2, axis=-1)
        return x + _dense(w, "down", ACTIVATIONS[self.activation](gate) * hidden)

    def logits(self, w: Weights, x: Array) -> Array:
        return _head(w, self._norm(w, "norm", x))

    def _split_last(self, heads: Array) -> tuple[Array, Array]:
        return heads[:, :, : -self.key_heads], heads[:, :, -self.key_heads :]

    def _norm(self, w: Weights, name: str, x: Array) -> Array:
        return jaxops.rms_norm(x, w[f"{name}.weight"], epsilon=self.epsilon)


Network = Gpt2 | Llama


def _rows(table: Array, numbers: Array) -> Array:
    return table[numbers].astype(jnp.float32)
