"""wav2vec 2.0 with a CTC head, on jaxops' attention, norms and linear layers."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from examples.lm import checkpoints
from examples.lm.files import find, read_json
from examples.lm.models import Weights

# A longer recording is run in windows of so many frames, whose edges are only context.
_WINDOW, _CONTEXT = 1500, 100
_gelu = functools.partial(jax.nn.gelu, approximate=False)


class Network(NamedTuple):
    """The static settings."""

    kernels: tuple[int, ...]
    strides: tuple[int, ...]
    heads: int
    groups: int
    epsilon: float

    @property
    def hop(self) -> int:
        """The samples from one frame to the next."""
        return math.prod(self.strides)

    @property
    def span(self) -> int:
        """The samples that make one frame."""
        return 1 + sum((k - 1) * math.prod(self.strides[:i]) for i, k in enumerate(self.kernels))


class Model(NamedTuple):
    """A loaded model."""

    network: Network
    weights: Weights
    layers: list[Weights]
    vocabulary: dict[str, int]
    blank: int
    rate: int  # of samples a second
    normalizes: bool


def load(name: str) -> Model:
    """Loads a model from a folder, or else by its name on Hugging Face."""
    files = ["config.json", "preprocessor_config.json", "vocab.json"]
    folder = find(name, files)
    config, audio, vocabulary = (read_json(folder / file) for file in files)
    usual = {"model_type": "wav2vec2", "feat_extract_norm": "group"}
    for key, value in (
        usual | dict.fromkeys(["hidden_act", "feat_extract_activation"], "gelu")
    ).items():
        if config.get(key, value) != value:
            raise ValueError(
                f"config.json has the {key} {config[key]!r}; this example runs {value}"
            )
    checkpoints.refuse(config, "do_stable_layer_norm", "conv_bias", "add_adapter")

    tensors = checkpoints.read_tensors(folder)
    everything = {
        key.removeprefix("wav2vec2."): jnp.asarray(tensors.read(key), jnp.float32)
        for key in list(tensors)
    }
    if "lm_head.weight" not in everything:
        raise ValueError("the checkpoint has no lm_head; take one that is tuned for CTC")

    def take(prefix: str) -> Weights:
        return {
            k.removeprefix(prefix): everything.pop(k)
            for k in list(everything)
            if k.startswith(prefix)
        }

    # The weight of the positions' convolution is stored as a length and then a direction.
    stored = take("encoder.pos_conv_embed.conv.")
    bias, length, direction = (stored[key] for key in sorted(stored))
    weight = length * direction / jaxops.vector_norm(direction, axis=(0, 1), keepdims=True)
    layers = [take(f"encoder.layers.{i}.") for i in range(config["num_hidden_layers"])]
    network = Network(
        tuple(config["conv_kernel"]),
        tuple(config["conv_stride"]),
        config["num_attention_heads"],
        config["num_conv_pos_embedding_groups"],
        config["layer_norm_eps"],
    )
    weights = everything | {"positions.weight": weight, "positions.bias": bias}
    blank, rate = config["pad_token_id"], audio["sampling_rate"]
    return Model(network, weights, layers, dict(vocabulary), blank, rate, audio["do_normalize"])


def _dense(w: Weights, name: str, x: Array) -> Array:
    return jaxops.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def _norm(network: Network, w: Weights, name: str, x: Array) -> Array:
    return jaxops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"], epsilon=network.epsilon)


def _convolve(x: Array, weight: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
    """Takes `[T, channels]`."""
    return lax.conv_general_dilated(
        x[None],
        weight,
        (stride,),
        [(padding, padding)],
        dimension_numbers=("NWC", "OIW", "NWC"),
        feature_group_count=groups,
    )[0]


@functools.partial(jax.jit, static_argnums=0)
def _embed(network: Network, w: Weights, samples: Array) -> Array:
    x = samples[:, None]
    for i, stride in enumerate(network.strides):
        name = f"feature_extractor.conv_layers.{i}"
        x = _convolve(x, w[f"{name}.conv.weight"], stride)
        if i == 0:  # Each channel is normalized over time.
            x = jaxops.layer_norm(x, axis=0) * w[f"{name}.layer_norm.weight"]
            x += w[f"{name}.layer_norm.bias"]
        x = _gelu(x)
    x = _norm(network, w, "feature_projection.layer_norm", x)
    x, weight = _dense(w, "feature_projection.projection", x), w["positions.weight"]
    positions = _convolve(x, weight, padding=weight.shape[2] // 2, groups=network.groups)
    return _norm(
        network, w, "encoder.layer_norm", x + _gelu(positions[: len(x)] + w["positions.bias"])
    )


@functools.partial(jax.jit, static_argnums=0)
def _layer(network: Network, w: Weights, x: Array) -> Array:
    q, k, v = (
        _dense(w, f"attention.{n}_proj", x).reshape(len(x), network.heads, -1) for n in "qkv"
    )
    attended = jaxops.dot_product_attention(q, k, v).reshape(x.shape)
    x = _norm(network, w, "layer_norm", x + _dense(w, "attention.out_proj", attended))
    hidden = _gelu(_dense(w, "feed_forward.intermediate_dense", x))
    return _norm(network, w, "final_layer_norm", x + _dense(w, "feed_forward.output_dense", hidden))


def logits(model: Model, samples: np.ndarray) -> np.ndarray:
    """Returns `[frames, classes]` for one channel at the model's rate."""
    network = model.network
    frames = (len(samples) - network.span) // network.hop + 1
    if frames < 1:
        raise ValueError(f"the audio is shorter than one frame of {network.span} samples")
    if model.normalizes:
        samples = np.asarray(jaxops.layer_norm(samples, epsilon=1e-7))
    # All windows have one length, so they share a compilation.
    length = len(samples) - max(frames - _WINDOW, 0) * network.hop
    parts, done = [], 0
    while done < frames:
        first = max(min(done - _CONTEXT, frames - _WINDOW), 0)
        x = _embed(network, model.weights, samples[first * network.hop :][:length])
        for layer in model.layers:
            x = _layer(network, layer, x)
        end = frames if first + _WINDOW >= frames else first + _WINDOW - _CONTEXT
        parts.append(np.asarray(_dense(model.weights, "lm_head", x))[done - first : end - first])
        done = end
    return np.concatenate(parts)
