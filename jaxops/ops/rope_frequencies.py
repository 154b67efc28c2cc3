"""The frequencies of `rope`, as a model's configuration gives them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

_Vector: TypeAlias = np.ndarray[Any, np.dtype[np.float64]]


class RopeFrequencies(NamedTuple):
    """What `rope` takes as `frequencies`.

    Attributes:
        frequencies: `[F]`, in radians a position. They are float64, which far positions need.
        attention_factor: multiplies the rotated features. It is 1 except under YaRN.
    """

    frequencies: _Vector
    attention_factor: float = 1.0


def rope_frequencies(config: Mapping[str, Any]) -> RopeFrequencies:
    """Returns the rotary frequencies of a Hugging Face model, with its scaling.

    Args:
        config: the contents of config.json, or a transformers configuration's `to_dict()`. The
            head size is `head_dim`, or `hidden_size / num_attention_heads`. `rope_theta`,
            `partial_rotary_factor`, and `rope_scaling` or `rope_parameters` are read. The scaling
            may be "default", "linear", "llama3" or "yarn".

    Raises:
        ValueError: for another kind of scaling, or a missing key, by name.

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
    scaling = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if layers := [name for name, entry in scaling.items() if isinstance(entry, Mapping)]:
        raise ValueError(
            f"config has rope_parameters for each of {layers}; pass it with those of one kind of "
            f"layer, as in config | {{'rope_parameters': config['rope_parameters'][{layers[0]!r}]}}"
        )
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind not in _SCALINGS:
        raise ValueError(
            f"config has the rope_type {kind!r}, and only {', '.join(map(repr, _SCALINGS))} are "
            "known; compute the frequencies yourself and pass them to rope"
        )
    # As in transformers, the model's own trained length wins over that among the scaling's keys.
    trained = {_TRAINED: config.get(_TRAINED)}
    layered = ({_TRAINED: config.get("max_position_embeddings")}, config, scaling, trained)
    values = _Values((k, v) for layer in layered for k, v in layer.items() if v is not None)
    head_size = values.get("head_dim") or values["hidden_size"] // values["num_attention_heads"]
    size = int(head_size * values.get("partial_rotary_factor", 1))
    base = float(values.get("rope_theta", 10000))
    return _SCALINGS[kind](base ** (-np.arange(0, size, 2) / size), values, base, size)


_TRAINED = "original_max_position_embeddings"


class _Values(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ValueError(f"config needs {key!r} to give the rotary frequencies, and has none")


def _slowed(frequencies: _Vector, factor: float, share: Any) -> _Vector:
    """Goes from each frequency, at a `share` of 0, to that over `factor`, at 1."""
    return frequencies * (1 + np.clip(share, 0, 1) * (1 / factor - 1))


def _llama3(frequencies: _Vector, values: _Values, *_: Any) -> RopeFrequencies:
    """Slows the pairs that made few turns over the trained length."""
    few, many = values["low_freq_factor"], values["high_freq_factor"]
    turns = frequencies * values[_TRAINED] / math.tau
    share = (many - turns) / (many - few) if many != few else turns < few
    return RopeFrequencies(_slowed(frequencies, values["factor"], share))


def _yarn(frequencies: _Vector, values: _Values, base: float, size: int) -> RopeFrequencies:
    """Does the same on a ramp over the pairs' numbers, and sharpens the attention to match."""
    factor = values.get("factor") or values["max_position_embeddings"] / values[_TRAINED]

    def pair_that_makes(turns: float) -> float:
        return size / 2 * math.log(values[_TRAINED] / (turns * math.tau), base)

    def sharpening(weight: float) -> float:
        return 1 + weight * math.log(max(factor, 1)) / 10

    first = pair_that_makes(values.get("beta_fast") or 32)
    last = pair_that_makes(values.get("beta_slow") or 1)
    if values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    share = (np.arange(len(frequencies)) - first) / (last - first or 1e-3)
    gain = sharpening(1)
    if values.get("mscale") and values.get("mscale_all_dim"):
        gain = sharpening(values["mscale"]) / sharpening(values["mscale_all_dim"])
    return RopeFrequencies(
        _slowed(frequencies, factor, share), values.get("attention_factor", gain)
    )


_SCALINGS: Mapping[str, Callable[[_Vector, _Values, float, int], RopeFrequencies]] = {
    "default": lambda frequencies, *_: RopeFrequencies(frequencies),
    "linear": lambda frequencies, values, *_: RopeFrequencies(frequencies / values["factor"]),
    "llama3": _llama3,
    "yarn": _yarn,
}
