"""Reads a Hugging Face config into the rotary settings of its layers, as transformers does."""

import re
import sys
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, TypeAlias

from jaxops.ops import rope_models as models
from jaxops.ops.rope_models import BASE, FRACTION, FULL, SLIDING, TRAINED

Config: TypeAlias = Mapping[str, Any]
# Far more than any model has. A larger head size is a typo, and would fill the memory.
_LARGEST_HEAD = 2**16
_ROTARY_KEY = re.compile(r"(^|_)(rope|rotary)(_|$)")
# These keys choose the feature pairs or the rotated layers, and do not affect the frequencies.
_HARMLESS_KEY = re.compile(r"interleave|^no_rope_layer")


class Settings(NamedTuple):
    """One layer's rotary embedding, which rotates `size` features."""

    kind: str
    base: float
    size: int
    parameters: Config


def positive(value: Any, key: str) -> float:
    """Returns the value of `key` as a float, if it is a finite positive number."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and 0 < value <= sys.float_info.max):
        raise ValueError(f"config's {key} must be a finite positive number, got {value!r}")
    return float(value)


def needed(values: Config, key: str) -> float:
    """Returns the positive number that `values` must have under `key`."""
    if values.get(key) is None:
        raise ValueError(
            f"config needs {key!r} to give the rotary frequencies, and has none; add it, or pass "
            "the to_dict() of transformers' config"
        )
    return positive(values[key], key)


def layer_settings(config: Config, layer_type: str | None) -> list[tuple[Any, Settings | None]]:
    """Returns the type and settings of the layers of `layer_type`, or of all layers.

    The settings are None for a type of layer that has no rotary embedding.
    """
    if text := _mapping(config, "text_config"):
        if not text.get("model_type"):
            raise ValueError("config's text_config has no model_type to imply defaults; add it")
        return layer_settings({**models.TEXT_DEFAULTS.get(_model(config), {}), **text}, layer_type)
    _check_model_type(config)
    by_type = _parameters_by_layer_type(config)
    listed = _sequence(config, "layer_types")
    types = list(by_type or dict.fromkeys([*listed, FULL, SLIDING]))
    if layer_type is not None and layer_type not in types:
        raise ValueError(f"layer_type must be one of {types} for this config, got {layer_type!r}")
    used = [name for name in types if name in listed] or types
    found: list[tuple[Any, Settings | None]] = []
    for name in used if layer_type is None else [layer_type]:
        parameters = by_type[name] if by_type else _flat_parameters(config)
        if parameters is not None:
            for own, base in _layer_overrides(config, name):
                found.append((name, _settings({**config, **own}, {**parameters, **base})))
        else:
            found.append((name, None))
    return found or [(layer_type or "its", None)]


def _mapping(config: Config, key: str) -> Config:
    if (value := config.get(key)) is not None and not isinstance(value, Mapping):
        raise ValueError(f"config's {key} must be a mapping or None, got {value!r}")
    return value or {}


def _sequence(config: Config, key: str) -> Sequence[Any]:
    if (value := config.get(key)) is not None and not isinstance(value, list | tuple):
        raise ValueError(f"config's {key} must be a list or None, got {value!r}")
    return value or ()


def _model(config: Config) -> str:
    if not isinstance(model := config.get("model_type") or "", str):
        raise ValueError(f"config's model_type must be a string, got {model!r}")
    return model


def _keys(config: Config, key: str) -> tuple[str, ...]:
    """Returns the keys under which this model type states the usual `key`."""
    if (model := _model(config)) not in models.KNOWN:
        return models.ANY_KEYS.get(key, (key,))
    if model in models.LAYERED and key == FRACTION:  # Only the per-layer value applies.
        return ()
    return models.KEYS.get(model, {}).get(key, () if key == "rotary_dim" else (key,))


def _lookup(config: Config, key: str) -> float | None:
    """Returns the number that the config states for `key`, or else that its model type implies."""
    keys = _keys(config, key)
    for own in keys:
        if config.get(own) is not None:
            return positive(config[own], own)
    if any(own in config for own in keys):  # A null turns the default off.
        return None
    return models.DEFAULTS.get(key, {}).get(_model(config))


def _check_model_type(config: Config) -> None:
    model = _model(config)
    if model in models.REFUSED or ("vision" in model and model not in models.KNOWN):
        raise ValueError(
            f"config has the model_type {model!r}, which is not supported; "
            "compute its frequencies yourself and pass them to rope"
        )
    key, on = models.SWITCHES.get(model, ("", None))
    if config.get(key, on) != on and (config[key] or on):
        raise ValueError(f"config's {key} is {config[key]!r}, so {model} has no rotary embedding")
    for key in filter(config.get, models.IGNORED.get(model, ())):
        raise ValueError(f"config sets {key}, which {model} would ignore; remove it")
    if model in models.KNOWN:
        return
    read = {"rope_scaling", "rope_parameters", "rope_local_base_freq", "layer_rope_theta"}
    read = read.union(*models.ANY_KEYS.values())
    for key, value in config.items():
        unread = _ROTARY_KEY.search(str(key)) and key not in read and not _HARMLESS_KEY.search(key)
        if unread and value is not None:
            raise ValueError(
                f"config has {key!r}, whose meaning is unknown for the model_type "
                f"{model or None!r}; restate it as {BASE} or {FRACTION}, or remove it"
            )


def _flat_parameters(config: Config) -> Config:
    given = _mapping(config, "rope_scaling") or _mapping(config, "rope_parameters")
    if given or config.get("rope_parameters") is not None:
        return given
    return models.DEFAULTS["rope_parameters"].get(_model(config), {})


def _parameters_by_layer_type(config: Config) -> dict[str, Config | None]:
    """Returns nothing where one set of parameters serves every type of layer."""
    model, given = _model(config), _mapping(config, "rope_parameters")
    scaling = _mapping(config, "rope_scaling")
    if not given and any(isinstance(value, Mapping) for value in scaling.values()):
        given, scaling = scaling, {}
    nested: dict[str, Any] = {k: v for k, v in given.items() if isinstance(v, Mapping)}
    older = models.OLDER_LAYERS.get(model)
    if model not in models.KNOWN and config.get("rope_local_base_freq") is not None:
        older = models.OLDER_LAYERS["gemma3_text"]
    if (model in models.LAYERED and not nested) or (older and given and not nested):
        raise ValueError(
            f"config needs rope_parameters for each type of layer of the model_type {model!r}; "
            "pass the to_dict() of transformers' config"
        )
    if older:
        if "type" in scaling and "rope_type" not in scaling:
            raise ValueError(f"{model} ignores the 'type' in rope_scaling; name it 'rope_type'")
        for name, (key, base, scaled) in older.items():
            base = positive(config[key], key) if key and key in config else base
            nested[name] = {BASE: base, **nested.get(name, {}), **(scaling if scaled else {})}
    elif nested and scaling and scaling != given:
        raise ValueError(
            "config has rope_scaling beside rope_parameters for each type of layer; move it into "
            "those of the layers that it scales"
        )
    if not nested:
        return {}
    # transformers looks for `truncate` beside the types of layer, not inside them.
    shared = {"truncate": given.get("truncate", True)}
    without = {name: None for name, value in given.items() if value is None}
    return without | {name: {**own, **shared} for name, own in nested.items()}


def _layer_overrides(config: Config, layer_type: str) -> list[tuple[Config, Config]]:
    """Returns the config and rope_parameters overrides of each rotated layer of this type."""
    model, overrides = _model(config), _mapping(config, "per_layer_config")
    own = {int(k) if str(k).isdecimal() else k: _mapping(overrides, k) for k in overrides}
    shared = own.get(layer_type, {})
    wide = models.DEFAULTS["global_head_dim"].get(model)
    if wide and layer_type == FULL and "per_layer_config" not in config:
        shared = {"head_dim": config.get("global_head_dim", wide)}
    bases = _sequence(config, "layer_rope_theta")
    if listed := _sequence(config, "layer_types"):
        numbers = [i for i, name in enumerate(listed) if name == layer_type]
    else:  # Any layer may be of this type, even one with no override.
        numbers = [*range(len(bases) or len(own) + 1), *(k for k in own if isinstance(k, int))]
    found: list[tuple[Config, Config]] = []
    for i in numbers:
        if i < len(bases) and not bases[i]:
            continue
        base = {}
        if i < len(bases) and not model.startswith("muse_"):  # Muse reads it only as on or off.
            base[BASE] = positive(bases[i], "layer_rope_theta")
        found.append(({**shared, **own.get(i, {})}, base))
    return found if numbers else [(shared, {})]


def _kind(config: Config, parameters: Config) -> str:
    model, kind = _model(config), parameters.get("rope_type") or parameters.get("type")
    if kind is None and parameters.get("factor") not in (None, 1):
        raise ValueError("config's scaling has a factor but no rope_type; add one, such as 'yarn'")
    if not isinstance(kind := kind or "default", str):
        raise ValueError(f"config's rope_type must be a string, got {kind!r}")
    kind = models.KINDS.get(model, {}).get(kind, kind)
    if kind == "dynamic" and parameters.get("alpha"):
        return "ntk_alpha" if model.startswith("hunyuan") or model not in models.KNOWN else kind
    if model == "mistral4" and kind == "default":  # transformers would rotate too many features.
        raise ValueError("config has the rope_type 'default', but mistral4 needs a scaling")
    if kind == "default":
        return kind
    if model == "phimoe":
        if kind != "longrope":
            raise ValueError(f"config has the rope_type {kind!r}, but phimoe takes 'longrope'")
        return "phimoe_longrope"
    scaled = config.get("rope_scaling_layers")
    if isinstance(scaled, list) and len(scaled) != config.get("num_hidden_layers"):
        raise ValueError(
            "config's rope_scaling_layers scales only some layers; remove it for their "
            "frequencies, and the scaling too for those of the rest"
        )
    return kind


def _parameter(config: Config, parameters: Config, key: str, usual: Any) -> float | None:
    """Returns `key` from rope_parameters, or else from the config's own keys."""
    if parameters.get(key) is not None:
        return positive(parameters[key], key)
    value, model = _lookup(config, key), _model(config)
    stated = config.get(key) or _mapping(config, "attn_config").get(key)
    if stated is not None and stated != (value or usual):
        raise ValueError(
            f"config has a {key} of {stated!r} where {model or 'transformers'} would ignore it and "
            f"take {value or usual}; remove it, or move it into rope_parameters"
        )
    return value


def _head_size(config: Config) -> int:
    if (size := _lookup(config, "head_dim")) is None:
        sizes = {key: _lookup(config, key) for key in ("hidden_size", "num_attention_heads")}
        # Zamba2 attends over the hidden state joined to the embedding.
        width = needed(sizes, "hidden_size") * (2 if _model(config) == "zamba2" else 1)
        size = width // needed(sizes, "num_attention_heads")
    return _whole(size, "head_dim, or hidden_size / num_attention_heads,")


def _whole(size: float, name: str) -> int:
    if size % 1 or not 2 <= size <= _LARGEST_HEAD:
        raise ValueError(f"config's {name} must be an integer in 2..{_LARGEST_HEAD}, got {size:g}")
    return int(size)


def _settings(config: Config, parameters: Config) -> Settings:
    model, kind = _model(config), _kind(config, parameters)
    for key in models.REQUIRED.get(model, ()):
        if key not in (parameters if key == FRACTION else config):
            raise ValueError(
                f"config needs {key!r} for the model_type {model!r}; pass the to_dict() of "
                "transformers' config"
            )
    base = _parameter(config, parameters, BASE, None)
    if model and (base is None or parameters.get(BASE, base) is None):  # A null turns it off.
        raise ValueError(
            f"config has no {BASE}, and the model_type {model!r} implies none here; if it has a "
            f"rotary embedding, add {BASE}, or pass the part of the config that has it"
        )
    fraction = _parameter(config, parameters, FRACTION, 1)
    if fraction is not None and fraction > 1:
        raise ValueError(f"config's {FRACTION} or rotary_pct must be at most 1, got {fraction}")
    whole = model in models.KNOWN and model not in models.DEFAULTS[FRACTION]
    if kind == "proportional":
        size = _head_size(config)
    elif whole and fraction not in (None, 1):
        raise ValueError(f"config sets {FRACTION}, but {model} turns the whole head; remove it")
    elif fraction is None and (rotary := _lookup(config, "rotary_dim")):
        size = _whole(rotary, " or ".join(_keys(config, "rotary_dim")))
    else:
        size = _whole(int(_head_size(config) * (fraction or 1)), f"head size times {FRACTION}")
    longest = _lookup(config, "max_position_embeddings")
    lengths = {"max_position_embeddings": longest, TRAINED: longest}
    given = {key: value for key, value in parameters.items() if value is not None}
    given.pop("max_position_embeddings", None)
    # As in transformers, the model's own trained length takes precedence over the one in the
    # scaling parameters.
    if not _parameters_by_layer_type(config):
        given[TRAINED] = _lookup(config, TRAINED) or given.get(TRAINED, longest)
    return Settings(kind, base or 1e4, size, lengths | given | {FRACTION: fraction or 1})
