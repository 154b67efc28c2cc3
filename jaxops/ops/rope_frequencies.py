"""Computes the frequencies for `rope` from a model's configuration."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxops.ops.parameters import positive_size
from jaxops.ops.rope_config import Settings, layer_settings, needed, positive
from jaxops.ops.rope_models import FRACTION, TRAINED

_Vector: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]


class RopeFrequencies(NamedTuple):
    """The result of `rope_frequencies`, which `rope` accepts as `frequencies`.

    Attributes:
        frequencies: `[F]`, in radians per position. They are float64, which large positions need.
        attention_factor: multiplies the rotated features. It is 1 except under YaRN and LongRoPE.
    """

    frequencies: _Vector
    attention_factor: float = 1.0


def rope_frequencies(
    config: Mapping[str, Any], *, layer_type: str | None = None, length: int | None = None
) -> RopeFrequencies:
    """Returns the rotary frequencies of a Hugging Face model, as transformers computes them.

    The scaling may be "default", "linear", "dynamic", "llama3", "yarn", "longrope" or
    "proportional". Older keys such as `rotary_pct` are read, and so are the defaults that the
    `model_type` implies. A model type that jaxops does not know must state its base.

    Args:
        config: the contents of config.json, or a transformers configuration's `to_dict()`. For a
            multimodal model, its `text_config` is used.
        layer_type: such as "full_attention" or "sliding_attention". Required where layers differ.
        length: the number of positions in use. Required for "dynamic" and "longrope".

    Raises:
        ValueError: naming the key or the model type that is missing, invalid or not supported.

    Example:
        >>> config = {"head_dim": 4, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
        >>> frequencies = jaxops.rope_frequencies(config)
        >>> frequencies.frequencies.tolist()
        [0.5, 0.005]
        >>> jaxops.rope(jnp.ones((3, 1, 4)), jnp.arange(3), frequencies=frequencies).shape
        (3, 1, 4)
    """
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config must be a mapping, got {type(config).__name__}; pass config.to_dict()"
        )
    length = None if length is None else positive_size(length, "length")
    layers = layer_settings(config, layer_type)
    settings = layers[0][1]
    if any(other != settings for _, other in layers):
        if layer_type is None and len(types := list(dict(layers))) > 1:
            raise ValueError(f"config's layers differ; pass layer_type, one of {types}")
        raise ValueError(
            "config's per_layer_config or layer_rope_theta differs among layers of one type; "
            "remove it, and put one layer's values in its place"
        )
    if settings is None:
        raise ValueError(f"config gives {layers[0][0]} layers no rotary embedding")
    if settings.kind not in _SCALINGS:
        raise ValueError(
            f"config has the rope_type {settings.kind!r}, which is not supported; check the "
            "spelling, or compute the frequencies yourself and pass them to rope"
        )
    return _SCALINGS[settings.kind](settings, length)


def _unscaled(settings: Settings, stretch: float = 1) -> _Vector:
    """Returns the frequencies, with the base raised so that the lowest is divided by `stretch`."""
    features = np.arange(0, settings.size, 2)
    slowing = stretch ** (features / max(settings.size - 2, 1))
    return settings.base ** (-features / settings.size) / slowing


def _optional(settings: Settings, key: str, default: float) -> float:
    return positive(settings.parameters.get(key, default), key)


def _given_length(length: int | None, kind: str) -> int:
    if length is None:
        raise ValueError(
            f"config's rope_type {kind!r} depends on the positions in use; pass their number "
            "as length"
        )
    return length


def _factor(settings: Settings) -> float:
    """Returns the stated factor, or else the growth from the trained length."""
    values = settings.parameters
    if "factor" in values:
        return needed(values, "factor")
    return needed(values, "max_position_embeddings") / needed(values, TRAINED)


def _slowed(frequencies: _Vector, factor: float, share: Any) -> _Vector:
    """Interpolates from each frequency, at `share` 0, to frequency / `factor`, at `share` 1."""
    return frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1))


def _linear(settings: Settings, _: int | None) -> RopeFrequencies:
    return RopeFrequencies(_unscaled(settings) / needed(settings.parameters, "factor"))


def _proportional(settings: Settings, _: int | None) -> RopeFrequencies:
    """Spaces the frequencies over the whole head, and zeroes all but those of the first pairs."""
    frequencies = _unscaled(settings)[: settings.size // 2] / _optional(settings, "factor", 1)
    frequencies[int(settings.parameters[FRACTION] * settings.size // 2) :] = 0
    return RopeFrequencies(frequencies)


def _dynamic(settings: Settings, length: int | None) -> RopeFrequencies:
    """Raises the base as the length grows past the model's own."""
    factor, longest = (
        needed(settings.parameters, k) for k in ("factor", "max_position_embeddings")
    )
    excess = max(_given_length(length, "dynamic") / longest - 1, 0)
    return RopeFrequencies(_unscaled(settings, 1 + factor * excess))


def _ntk_alpha(settings: Settings, _: int | None) -> RopeFrequencies:
    """Hunyuan's "dynamic", which raises the base by the same amount at any length."""
    return RopeFrequencies(_unscaled(settings, needed(settings.parameters, "alpha")))


def _llama3(settings: Settings, _: int | None) -> RopeFrequencies:
    """Lowers the frequencies of pairs that complete few rotations over the trained length."""
    keys = ("low_freq_factor", "high_freq_factor", "factor", TRAINED)
    few, many, factor, trained = (needed(settings.parameters, key) for key in keys)
    if many < few:
        raise ValueError(f"config's high_freq_factor {many} is below its low_freq_factor {few}")
    frequencies = _unscaled(settings)
    turns = frequencies * trained / math.tau
    share = (many - turns) / (many - few) if many != few else turns < few
    return RopeFrequencies(_slowed(frequencies, factor, share))


def _yarn(settings: Settings, _: int | None) -> RopeFrequencies:
    """Lowers the low frequencies along a ramp, and scales the attention to match."""
    values, size, factor = settings.parameters, settings.size, _factor(settings)
    if settings.base <= 1:
        raise ValueError(f"config's rope_theta must be above 1 for yarn, got {settings.base}")

    def pair_that_makes(key: str, default: float) -> float:
        turns = positive(values.get(key) or default, key)
        return size / 2 * math.log(needed(values, TRAINED) / (turns * math.tau), settings.base)

    def sharpening(weight: float) -> float:
        return 1 + weight * math.log(max(factor, 1)) / 10

    first, last = pair_that_makes("beta_fast", 32), pair_that_makes("beta_slow", 1)
    if values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    frequencies = _unscaled(settings)
    share = (np.arange(len(frequencies)) - first) / (last - first or 1e-3)
    gain = sharpening(1)
    if values.get("mscale") and values.get("mscale_all_dim"):
        gain = sharpening(needed(values, "mscale")) / sharpening(needed(values, "mscale_all_dim"))
    return RopeFrequencies(
        _slowed(frequencies, factor, share), _optional(settings, "attention_factor", gain)
    )


def _longrope(settings: Settings, length: int | None) -> RopeFrequencies:
    """Divides each frequency by its own factor, from another list past the trained length."""
    length, trained = _given_length(length, "longrope"), needed(settings.parameters, TRAINED)
    if trained <= 1:
        raise ValueError(f"config's {TRAINED} must be above 1, got {trained}")
    frequencies, key = _unscaled(settings), "long_factor" if length > trained else "short_factor"
    factors = settings.parameters.get(key)
    if not isinstance(factors, list | tuple) or len(factors) != len(frequencies):
        raise ValueError(
            f"config's {key} must list {len(frequencies)} numbers, one a pair, got {factors!r}"
        )
    gain = math.sqrt(1 + math.log(max(_factor(settings), 1), trained))
    return RopeFrequencies(
        frequencies / [positive(x, key) for x in factors],
        _optional(settings, "attention_factor", gain),
    )


def _phimoe_longrope(settings: Settings, length: int | None) -> RopeFrequencies:
    """PhiMoE states its own gain. transformers keeps its `short_factor` at every length."""
    long = _given_length(length, "longrope") > needed(settings.parameters, TRAINED)
    gain = needed(settings.parameters, "long_mscale" if long else "short_mscale")
    return RopeFrequencies(_longrope(settings, 1).frequencies, gain)


_SCALINGS: Mapping[str, Callable[[Settings, int | None], RopeFrequencies]] = {
    "default": lambda settings, _: RopeFrequencies(_unscaled(settings)),
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "ntk_alpha": _ntk_alpha,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "phimoe_longrope": _phimoe_longrope,
}
