"""How `rope_frequencies` reads a config. test_rope_models.py compares it with transformers."""

import math

import numpy as np
import pytest

import jaxops

WIDTH = {"hidden_size": 256, "num_attention_heads": 4}
FULL, SLIDING = "full_attention", "sliding_attention"
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = {
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "rope_scaling": LINEAR},
}
GRANITE = {"model_type": "granite_swa", "layer_types": [FULL, SLIDING, SLIDING]}
GEMMA4 = {
    "model_type": "gemma4_text",
    "rope_parameters": {FULL: {"rope_theta": 1e6}, SLIDING: None},
}


@pytest.mark.parametrize(
    ("config", "layer_type", "pairs", "base", "factor"),
    [
        ({"rotary_pct": 0.5, "rotary_emb_base": 50000}, None, 16, 5e4, 1),
        ({"model_type": "gpt_neox"}, None, 8, 1e4, 1),
        ({"rotary_dim": 16}, None, 8, 1e4, 1),
        ({"qk_rope_head_dim": 24, "head_dim": 96}, None, 12, 1e4, 1),
        ({"rope_theta": 1e6, "rope_local_base_freq": 2e4}, SLIDING, 32, 2e4, 1),
        ({"model_type": "mixtral"}, SLIDING, 32, 1e6, 1),
        ({"model_type": "new", "rope_theta": 5e4, "rope_interleave": True}, None, 32, 5e4, 1),
        ({"model_type": "olmo3"}, None, 32, 5e5, 1),
        (GEMMA, FULL, 128, 1e6, 8),
        (GEMMA, SLIDING, 128, 1e4, 1),
        (GEMMA4, FULL, 256, 1e6, 1),
        (GRANITE | {"layer_rope_theta": [1e6, 0, 2e4]}, SLIDING, 32, 2e4, 1),
    ],
)
def test_older_keys_and_implied_defaults(config, layer_type, pairs, base, factor):
    found = jaxops.rope_frequencies(WIDTH | config, layer_type=layer_type)
    np.testing.assert_allclose(found.frequencies, base ** -(np.arange(pairs) / pairs) / factor)


@pytest.mark.parametrize("value", [0, -64, math.nan, math.inf, "64", True, [64]])
@pytest.mark.parametrize(
    "key",
    [
        *("rope_theta", "rotary_emb_base", "rope_local_base_freq", "head_dim", "rotary_dim"),
        *("partial_rotary_factor", "rotary_pct", *WIDTH, "factor", "attention_factor"),
        "original_max_position_embeddings",
    ],
)
def test_a_bad_number_is_named(key, value):
    scaling = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 64}
    config = WIDTH | {"rope_scaling": scaling}
    (scaling if key in (*scaling, "attention_factor") else config)[key] = value
    with pytest.raises(ValueError, match=f"config's {key} must be"):
        jaxops.rope_frequencies(config, layer_type=FULL)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"rope_scaling": "linear"}, {}, "rope_scaling must be a mapping"),
        ({"rope_scaling": {"type": "liner"}}, {}, "rope_type 'liner'"),
        ({"rope_scaling": {"type": "linear"}}, {}, "needs 'factor'"),
        ({"rope_scaling": {"factor": 2}}, {}, "no rope_type"),
        ({"num_attention_heads": None}, {}, "needs 'num_attention_heads'"),
        ({"head_dim": 2**40}, {}, "head_dim"),
        ({"head_dim": 10**400}, {}, "head_dim"),
        ({"rotary_pct": 50}, {}, "rotary_pct must be at most 1"),
        ({"rope_ratio": 500}, {}, "'rope_ratio'"),
        ({"model_type": "bert"}, {}, "model_type 'bert'"),
        ({"model_type": "pixtral", "rope_theta": 1e4}, {}, "model_type 'pixtral'"),
        ({"model_type": "falcon", "alibi": True}, {}, "alibi"),
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, {}, "turns the whole head"),
        ({"model_type": "gpt_neox", "rope_theta": 5e4}, {}, "rope_theta of 50000.0"),
        ({"model_type": "olmo_hybrid", "rope_theta": None}, {}, "no rope_theta"),
        (GEMMA, {}, "pass layer_type"),
        (GEMMA, {"layer_type": "full"}, "layer_type must be one of"),
        (GEMMA4, {"layer_type": SLIDING}, "no rotary embedding"),
        (GRANITE | {"layer_rope_theta": [1, 2, 3]}, {"layer_type": SLIDING}, "layer_rope_theta"),
        (GRANITE | {"layer_rope_theta": [0, 2, 2]}, {"layer_type": FULL}, "no rotary embedding"),
        (
            {"max_position_embeddings": 8, "rope_scaling": LINEAR | {"rope_type": "dynamic"}},
            {},
            "length",
        ),
        ({"max_position_embeddings": 8, "rope_scaling": {"type": "longrope"}}, {}, "length"),
        (
            {"max_position_embeddings": 8, "rope_scaling": {"type": "longrope"}},
            {"length": 9},
            "long_factor",
        ),
        ({}, {"length": -1}, "length"),
    ],
)
def test_what_cannot_be_served_is_named(config, options, message):
    with pytest.raises(ValueError, match=message):
        jaxops.rope_frequencies(WIDTH | config, **options)
