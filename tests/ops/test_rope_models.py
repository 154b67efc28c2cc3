"""`rope_frequencies` against the rotary module of every model type in transformers."""

import copy
import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import numpy as np
import pytest

import jaxops
from jaxops.ops import rope_models

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore::FutureWarning")]
ROTARY_KEY = re.compile(r"(^|_)(rope|rotary)(_|$)")
SIZES = {"hidden_size", "num_attention_heads", "max_position_embeddings", "layer_types"}
LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
# Each is tried on every model type, whether or not its config class reads it.
OLDER_KEYS = [
    {},
    {"rope_theta": 5e4, "rope_scaling": LINEAR},
    {"rope_scaling": YARN, "original_max_position_embeddings": 256},
    {"rope_parameters": {"rope_type": "default"}},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 5e4, "partial_rotary_factor": 0.5}},
    {"rope_parameters": LINEAR | {"rope_theta": 5e4}},
    {"partial_rotary_factor": 0.75},
    {"head_dim": 48},
    {"rotary_pct": 0.5, "rotary_emb_base": 50000, "rotary_embedding_base": 40000},
    {"rotary_dim": 16, "qk_rope_head_dim": 24, "kv_channels": 40, "attention_head_dim": 56},
    {"rope_local_base_freq": 2e4, "global_rope_theta": 3e4, "local_rope_theta": 4e4},
]

# With their defaults, these have no rotary embedding along one axis, or no head size of their own.
REFUSED = """
    blt clvp_encoder cohere_compass_text dinov3_vit edgetam_video efficientloftr eomt_dinov3
    ernie4_5_vl_moe_text glm5_next_text kimi_linear mlcd pixtral sam2_video sam3_tracker_video
    sam3_vit_model sapiens2 seamless_m4t
"""


@pytest.fixture(scope="module")
def classes():
    """Returns each model type's config class."""
    transformers = pytest.importorskip("transformers")
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    yield dict(transformers.CONFIG_MAPPING.items())
    transformers.logging.set_verbosity(level)


def fields(cls):
    return {field.name for field in dataclasses.fields(cls)}


@functools.cache
def rotary_class(cls):
    from transformers import MODEL_MAPPING

    name = cls.__module__.replace("configuration_", "modeling_")
    if not list(Path(inspect.getfile(cls)).parent.glob("modeling_*")):  # It borrows a model.
        name = MODEL_MAPPING[cls].__module__
    module = vars(importlib.import_module(name))
    if cls.model_type == "roformer":
        return module["RoFormerSinusoidalPositionalEmbedding"]

    def fit(name):
        takes = inspect.signature(module[name]).parameters["config"].annotation
        shared = [i for i in range(len(name)) if cls.__name__.startswith(name[:i])]
        return takes is cls, "Vision" not in name, len(shared), -len(name)

    return module[max(filter(re.compile(r"Rotary\w*Embedding$").search, module), key=fit)]


def from_transformers(config, layer_type=None):
    """Returns the frequencies and the attention factor that the model's own module holds."""
    rotary = rotary_class(type(config))
    if config.model_type == "roformer":
        table = rotary(2, config.hidden_size // config.num_attention_heads).create_weight()
    elif hasattr(module := rotary(config), "embed_positions"):
        table = module.embed_positions
    else:
        prefix = f"{layer_type}_" if hasattr(module, f"{layer_type}_inv_freq") else ""
        gain = getattr(module, f"{prefix}attention_scaling", 1)
        return getattr(module, f"{prefix}inv_freq").numpy(), gain
    return np.arctan2(*np.split(table[1].numpy(), 2)), 1


def agree(found, expected):
    return found.frequencies.shape == expected[0].shape and all(
        np.allclose(a, b, rtol=1e-5, atol=0) for a, b in zip(found, expected, strict=True)
    )


def compare(cls, raw):
    """Yields the outcome of `raw`, and of its `to_dict()`, for each type of layer."""
    try:
        config = cls.from_dict(copy.deepcopy(raw))
    except Exception:  # transformers refuses it, with errors of many classes.
        return
    text = getattr(config, "text_config", None) or config
    parameters = getattr(text, "rope_parameters", None) or {}
    nested = [name for name, own in parameters.items() if isinstance(own, dict)]
    used = [name for name in nested if name in (getattr(text, "layer_types", None) or ())]
    for layer_type in used or nested or [None]:
        expected = None
        for form, given in {"raw": raw, "to_dict": config.to_dict()}.items():
            try:
                found = jaxops.rope_frequencies(given, layer_type=layer_type)
            except ValueError as error:
                yield form, f"refused: {error}"
                continue
            try:
                expected = expected or from_transformers(text, layer_type)
            except (AttributeError, KeyError, RuntimeError, TypeError, ValueError):
                yield form, "transformers builds no module"
                continue
            yield form, "equal" if agree(found, expected) else f"wrong in {layer_type}"


@functools.cache
def defaults(cls):
    return cls().to_dict()


def switched_on(name):
    return dict([rope_models.SWITCHES[name]] if name in rope_models.SWITCHES else [])


def least(name, cls):
    """Returns a config.json that leaves all it can to the model type."""
    stated = defaults(cls).get("text_config") or defaults(cls)
    own = SIZES | {cls.attribute_map.get(key) for key in SIZES}
    raw = {key: stated[key] for key in own if stated.get(key) is not None}
    # With another width, a default head size differs from the width over the heads.
    raw |= {key: 3 * raw[key] for key in ("hidden_size", "d_model", "n_embd") if key in raw}
    return raw | switched_on(name) | {"model_type": name}


def variants(cls):
    yield from OLDER_KEYS
    layers = defaults(cls).get("rope_parameters") or {}
    if nested := [name for name, own in layers.items() if isinstance(own, dict)]:
        for own in ({"rope_type": "default"}, LINEAR, LINEAR | {"partial_rotary_factor": 0.5}):
            yield {"rope_parameters": {name: own | {"rope_theta": 5e4} for name in nested}}


def wrong(cls, raw):
    return [(raw, form, outcome) for form, outcome in compare(cls, raw) if outcome[:5] == "wrong"]


def test_every_model_type_equals_transformers_or_is_refused(classes):
    faults, refused = [], set()
    for name, cls in classes.items():
        if name not in rope_models.KNOWN and not any(map(ROTARY_KEY.search, fields(cls))):
            continue
        if {outcome for _, outcome in compare(cls, defaults(cls) | switched_on(name))} != {"equal"}:
            refused.add(name)
        for keys in variants(cls):
            faults += wrong(cls, least(name, cls) | keys)
    assert not faults
    assert {name for name in refused if "vision" not in name} == set(REFUSED.split())


def test_a_multimodal_config_gives_its_text_models(classes):
    faults, count = [], 0
    for name, cls in classes.items():
        text = cls.sub_configs_defaults.get("text_config")
        if text and text.model_type in rope_models.KNOWN:
            inner = least(text.model_type, classes[text.model_type])
            faults += wrong(cls, {"model_type": name, "text_config": inner})
            count += 1
    assert not faults
    assert count > 100


SMALL = {"hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 256}
SMALL |= {"num_key_value_heads": 4, "original_max_position_embeddings": 64}
LONG = {"short_factor": [1.0, 1.1, 1.2, 1.3], "long_factor": [1.0, 2.0, 4.0, 8.0]}
LONG |= {"type": "longrope", "original_max_position_embeddings": 64}


@pytest.mark.parametrize("length", [2, 64, 65, 256, 257, 1000])
@pytest.mark.parametrize(
    ("name", "scaling"),
    [
        ("llama", {"type": "dynamic", "factor": 2.0}),
        ("llama", LONG | {"factor": 8.0}),
        ("phi3", LONG),
        ("phi3", LONG | {"type": "su", "attention_factor": 1.5}),
        ("phimoe", LONG | {"short_mscale": 1.1, "long_mscale": 1.3}),
        ("hunyuan_v1_dense", {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}),
    ],
)
def test_a_scaling_that_depends_on_the_length(name, scaling, length, classes):
    import torch

    raw = SMALL | {"model_type": name, "head_dim": 8, "rope_scaling": scaling}
    config = classes[name].from_dict(copy.deepcopy(raw))
    cos, sin = rotary_class(type(config))(config)(torch.ones(1), torch.tensor([[1, length - 1]]))
    for given in (raw, config.to_dict()):
        frequencies, gain = jaxops.rope_frequencies(given, length=length)
        turned = gain * np.exp(1j * frequencies)
        np.testing.assert_allclose(cos[0, 0, :4], turned.real, rtol=1e-5)
        np.testing.assert_allclose(sin[0, 0, :4], turned.imag, rtol=1e-5)
