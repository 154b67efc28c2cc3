"""GPT-2, Llama and Granite on jaxops, for the examples. `checkpoints.load` gives their weights.

A network is static, and holds no arrays. The weights keep their stored type or are quantized, and
the arithmetic is float32. Attention is left to the caller, who may keep a cache. A network's
`ops` may be `examples.lm.stock` in place of jaxops, for a comparison.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops

# Each is an array, or a `QuantizedWeight`.
Weights = dict[str, Any]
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


def _dense(ops: ModuleType, w: Weights, name: str, x: Array) -> Array:
    return ops.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))


def head(w: Weights) -> Any:
    """A tied model reads its logits off the embedding."""
    return w.get("head.weight", w["tokens.weight"])


class Gpt2(NamedTuple):
    """GPT-2: learned positions, layer norm, and one hidden layer."""

    key_heads: int
    head_size: int
    epsilon: float
    activation: str
    ops: ModuleType = jaxops

    def embed(self, w: Weights, tokens: Array, positions: Array) -> Array:
        return _rows(w["tokens.weight"], tokens) + _rows(w["positions.weight"], positions)

    def layer(self, w: Weights, x: Array, positions: Array, attend: Attend) -> Array:
        dense = functools.partial(_dense, self.ops, w)
        heads = dense("qkv", self.norm(w, "attention_norm", x))
        q, k, v = jnp.split(heads.reshape(*x.shape[:2], -1, self.head_size), 3, axis=2)
        x += dense("out", attend(q, k, v, w.get("scale")).reshape(x.shape))
        hidden = dense("up", self.norm(w, "mlp_norm", x))
        return x + dense("down", ACTIVATIONS[self.activation](hidden))

    def logits(self, w: Weights, x: Array) -> Array:
        return self.ops.linear(self.norm(w, "norm", x), head(w))

    def norm(self, w: Weights, name: str, x: Array) -> Array:
        return self.ops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"], epsilon=self.epsilon)


class Multipliers(NamedTuple):
    """Granite's constant factors. That of the queries is on top of attention's usual scale."""

    embedding: float = 1.0
    query: float = 1.0
    residual: float = 1.0
    logits: float = 1.0


class Llama(NamedTuple):
    """Llama: rotary positions, RMS norm, grouped heads, and a gated hidden layer.

    In Granite, each token picks `experts` of many such layers. They run on jaxops with any `ops`.
    """

    key_heads: int
    head_size: int
    epsilon: float
    activation: str
    frequencies: tuple[float, ...]
    attention_factor: float
    experts: int = 0
    multipliers: Multipliers = Multipliers()
    ops: ModuleType = jaxops

    def embed(self, w: Weights, tokens: Array, positions: Array) -> Array:
        return _rows(w["tokens.weight"], tokens) * self.multipliers.embedding

    def layer(self, w: Weights, x: Array, positions: Array, attend: Attend) -> Array:
        dense = functools.partial(_dense, self.ops, w)
        heads = dense("qkv", self.norm(w, "attention_norm", x))
        qk, v = self._split_last(heads.reshape(*x.shape[:2], -1, self.head_size))
        rotation = jaxops.RopeFrequencies(np.array(self.frequencies), self.attention_factor)
        q, k = self._split_last(self.ops.rope(qk, positions, frequencies=rotation))
        attended = attend(q * self.multipliers.query, k, v, None)
        x += self.multipliers.residual * dense("out", attended.reshape(*x.shape[:2], -1))
        return x + self.multipliers.residual * self._mlp(w, self.norm(w, "mlp_norm", x))

    def _mlp(self, w: Weights, x: Array) -> Array:
        def gated(product: Callable[[str, Array], Array], x: Array) -> Array:
            gate, hidden = jnp.split(product("up", x), 2, axis=-1)
            return product("down", ACTIVATIONS[self.activation](gate) * hidden)

        if not self.experts:
            return gated(functools.partial(_dense, self.ops, w), x)
        logits, chosen = jaxops.top_k(_dense(self.ops, w, "router", x), self.experts)
        y = gated(
            lambda name, x: jaxops.expert_linear(x, w[f"{name}.weight"], chosen), x[:, :, None]
        )
        return (jax.nn.softmax(logits)[..., None] * y).sum(-2)

    def logits(self, w: Weights, x: Array) -> Array:
        return self.ops.linear(self.norm(w, "norm", x), head(w))

    def _split_last(self, heads: Array) -> tuple[Array, Array]:
        return heads[:, :, : -self.key_heads], heads[:, :, -self.key_heads :]

    def norm(self, w: Weights, name: str, x: Array) -> Array:
        """The last one, "norm", also scales the logits, for a loss that never holds them."""
        y = self.ops.rms_norm(x, w[f"{name}.weight"], epsilon=self.epsilon)
        return y * self.multipliers.logits if name == "norm" else y


Network = Gpt2 | Llama


def _rows(table: Any, numbers: Array) -> Array:
    if isinstance(table, jaxops.QuantizedWeight):
        return jax.tree.map(lambda leaf: leaf[numbers], table).dequantize()
    return table[numbers].astype(jnp.float32)
