"""A BERT encoder on jaxops, which gives the mean of each text's last hidden states."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops

Weights = dict[str, Any]
_EPSILON = 1e-12


def arrange(tensors: Weights) -> Weights:
    """Takes a checkpoint's tensors, and joins each layer's query, key and value into one matmul."""
    weights = {key: x for key, x in tensors.items() if ".self." not in key}
    for key in (key for key in tensors if ".self.query." in key):
        parts = [tensors[key.replace("query", part)] for part in ("query", "key", "value")]
        weights[key.replace("query", "qkv")] = np.concatenate(parts)
    return weights


def _hidden(w: Weights, heads: int, tokens: Array, positions: Array, **limits: Any) -> Array:
    def dense(name: str, x: Array) -> Array:
        return jaxops.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name: str, x: Any) -> Array:
        scale, bias = (w[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return jaxops.layer_norm(x, scale, bias, epsilon=_EPSILON)

    ids = {"word": tokens, "position": positions, "token_type": 0}
    x = norm("embeddings", sum(w[f"embeddings.{n}_embeddings.weight"][i] for n, i in ids.items()))
    for i in range(sum(key.endswith("qkv.weight") for key in w)):
        layer = f"encoder.layer.{i}"
        qkv = dense(f"{layer}.attention.self.qkv", x).reshape(*x.shape[:-1], 3 * heads, -1)
        out: Any = jaxops.dot_product_attention(*jnp.split(qkv, 3, -2), **limits)
        out = dense(f"{layer}.attention.output.dense", out.reshape(x.shape))
        x = norm(f"{layer}.attention.output", x + out)
        inner = jax.nn.gelu(dense(f"{layer}.intermediate.dense", x), approximate=False)
        x = norm(f"{layer}.output", x + dense(f"{layer}.output.dense", inner))
    return x


def padded(w: Weights, heads: int, tokens: Array, lengths: Array) -> Array:
    """Takes tokens `[B, T]`."""
    positions = jnp.arange(tokens.shape[1])
    x = _hidden(w, heads, tokens, positions, key_value_seq_lengths=lengths)
    return x.mean(1, where=(positions < lengths[:, None])[..., None])


def packed(
    w: Weights, heads: int, count: int, tokens: Array, positions: Array, segments: Array
) -> Array:
    """Takes one row of `count` texts."""
    x = _hidden(w, heads, tokens, positions, segment_ids=segments)
    means = jaxops.segment_reduce(x, segments, "avg", num_segments=count)
    assert isinstance(means, Array)
    return means
