"""Bad input is refused by name, with a remedy."""

import jax
import numpy as np
import pytest

import jaxops

X = np.ones((2, 5, 4, 8), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": X[0, 0]}, ValueError, r"query must have shape \[..., T, N, H\].*add an axis"),
        ({"key": X.astype(int)}, TypeError, "key must have a floating.*astype"),
        ({"query": "text"}, TypeError, "query must be an array"),
        ({"key": X[:, :, :3], "value": X[:, :, :3]}, ValueError, "4 heads.*key's 3 heads"),
        ({"value": X[:, :4]}, ValueError, "key and value must have the same length"),
        ({"key": X[..., :4]}, ValueError, "same head size, got 8 and 4"),
        ({"query": np.ones((3, 5, 4, 8))}, ValueError, "batch axes.*must broadcast"),
        ({"mask": np.ones((5, 5))}, TypeError, "mask must be boolean.*bias"),
        ({"bias": np.ones((5, 5), bool)}, TypeError, "bias.*as mask"),
        ({"bias": np.ones((2, 5, 5))}, ValueError, r"bias must broadcast to \[..., N, T, S\]"),
        ({"dropout_rate": 0.1}, ValueError, "needs a dropout_key.*jax.random.key"),
        ({"dropout_rate": 1.0}, ValueError, "dropout_rate must lie in"),
        ({"dropout_rate": 0.1, "dropout_key": 0}, TypeError, "dropout_key must be one PRNG key"),
        ({"query": X[:, :2], "local_window_size": 1}, ValueError, "needs query_offset"),
        ({"local_window_size": (1, -1)}, ValueError, "local_window_size.*none negative"),
        ({"local_window_size": 1.5}, TypeError, "local_window_size must be an integer"),
        ({"query_seq_lengths": [6, 1]}, ValueError, "query_seq_lengths must be between 0 and 5"),
        ({"key_value_seq_lengths": [-1, 1]}, ValueError, "key_value_seq_lengths must be between"),
        (
            {"key_value_seq_lengths": [1.0, 1.0]},
            TypeError,
            "key_value_seq_lengths must be integers",
        ),
        ({"query_offset": [0, 0, 0]}, ValueError, "query_offset must broadcast"),
        ({"key_start": [0, 1]}, ValueError, r"key_start\[:, None\]"),
        ({"query": X[:, :2], "segment_ids": [0, 1]}, ValueError, "segment_ids.*as many queries"),
        ({"sinks": np.ones(2)}, ValueError, r"sinks must have shape \[N\]"),
        ({"logits_soft_cap": 0}, ValueError, "logits_soft_cap must be positive"),
        ({"scale": np.ones(4)}, TypeError, "scale must be one real number"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be one of 'pallas'"),
        ({"implementation": "pallas"}, ValueError, "not an NVIDIA GPU.*implementation=None"),
    ],
)
def test_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        jaxops.dot_product_attention(**{"query": X, "key": X, "value": X, **arguments})


@pytest.mark.parametrize("name", ["is_causal", "logits_soft_cap", "local_window_size"])
def test_traced_static_option(name):
    with pytest.raises(TypeError, match=f"{name}.*make it static"):
        jax.jit(lambda x: jaxops.dot_product_attention(X, X, X, **{name: x}))(1)
