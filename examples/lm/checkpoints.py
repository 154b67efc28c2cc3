"""Loads and saves Hugging Face checkpoints for `models`. What it cannot honour, it refuses."""

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from tokenizers import Tokenizer

import jaxops
from examples.lm.files import TEMPLATE, WEIGHTS, Config, find, read_json, weight_files
from examples.lm.models import ACTIVATIONS, Gpt2, Llama, Multipliers, Network, Weights

_SETTINGS = ("config.json", "generation_config.json", "tokenizer_config.json")
# Constants that older checkpoints store beside their weights.
_BUFFERS = (".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq")


class _Source(NamedTuple):
    """One of the checkpoint's tensors, and its rows in one of ours."""

    key: str
    name: str
    rows: slice
    transposed: bool


class Model(NamedTuple):
    """A loaded model."""

    network: Network
    weights: Weights
    layers: list[Weights]
    tokenizer: Tokenizer
    context: int
    start_token: int | None  # One that the tokenizer's settings ask for.
    end_tokens: frozenset[int]
    folder: Path
    sources: list[_Source]

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of `text`, with the special ones that the model expects."""
        ids = self.tokenizer.encode(text).ids
        start = [] if self.start_token is None else [self.start_token]
        return ids if ids[:1] == start else start + ids


class Tensors(dict[str, Any]):
    """The file of each of a checkpoint's tensors. Reading takes it out, so any left over shows."""

    def __init__(self, width: str | None = None) -> None:
        self.width = width
        self.keys_in_file: dict[str, str] = {}
        self.sources: list[_Source] = []

    def read(self, key: str) -> np.ndarray:
        """The file is closed after each tensor, so that its pages do not stay in memory."""
        with safe_open(self.pop(key), "np") as file:
            return file.get_tensor(self.keys_in_file[key])

    def take(
        self,
        name: str,
        *sources: str,
        bias: bool = False,
        transposed: bool = False,
        exact: bool = False,
    ) -> Weights:
        """Returns a module under our `name`. Several `sources` are stacked into one product.

        An `exact` one is never quantized.
        """
        weights = {}
        for part in ("weight", "bias")[: 1 + bias]:
            if missing := [f"{s}.{part}" for s in sources if f"{s}.{part}" not in self]:
                raise ValueError(
                    f"the checkpoint has no tensor {missing[0]}, which config.json needs"
                )
            keys, ours = [f"{source}.{part}" for source in sources], f"{name}.{part}"
            arrays, end = [x.T if transposed else x for x in map(self.read, keys)], 0
            stacked = np.concatenate(arrays) if arrays[1:] else arrays[0]
            weights[ours] = jnp.asarray(stacked) if exact else self.stored(stacked)
            for key, x in zip(keys, arrays, strict=True):
                rows = slice(end, end := end + len(x))
                self.sources.append(_Source(self.keys_in_file[key], ours, rows, transposed))
        return weights

    def stored(self, x: np.ndarray) -> Any:
        """Quantizes a matrix, or a stack of them, if the model is to have a `width`."""
        if self.width is None or x.ndim < 2:
            return jnp.asarray(x)
        group_size = next((n for n in (32, 16) if x.shape[-1] % n == 0), None)
        # Waiting lets each stored tensor go before the next is copied.
        return jax.block_until_ready(jaxops.quantize_weight(x, self.width, group_size=group_size))


def load(name: str, width: str | None = None) -> Model:
    """Loads a model from a folder, or else by its name on Hugging Face.

    With a `width`, "int8" or "int4", every matrix is quantized, the embedding too, but no router.
    """
    folder = find(name, ["config.json", "tokenizer.json"], [*_SETTINGS, TEMPLATE])
    config, generation, tokenizing = (read_json(folder / file) for file in _SETTINGS)

    kind = config["model_type"]
    if kind not in _READERS:
        raise ValueError(
            f"config.json has the model_type {kind!r}; these examples run {', '.join(_READERS)}"
        )
    refuse(config, "quantization_config", "add_cross_attention", "rope_interleaved")
    tensors = read_tensors(folder, width)
    network, weights, layers = _READERS[kind](config, tensors)
    if "lm_head.weight" in tensors or not config.get("tie_word_embeddings", kind == "gpt2"):
        weights |= tensors.take("head", "lm_head")
    if unused := sorted(key for key in tensors if not key.endswith(_BUFFERS)):
        raise ValueError(f"the checkpoint holds {unused[0]}, for which config.json has no place")

    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # tokenizers raises no narrower class.
        raise ValueError(f"{folder / 'tokenizer.json'} cannot be read: {error}") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    ends = generation.get("eos_token_id", config.get("eos_token_id"))
    return Model(
        network,
        weights,
        layers,
        tokenizer,
        config["n_positions" if kind == "gpt2" else "max_position_embeddings"],
        config["bos_token_id"] if tokenizing.get("add_bos_token") else None,
        frozenset(ends if isinstance(ends, Sequence) else [] if ends is None else [ends]),
        folder,
        tensors.sources,
    )


def save(model: Model, folder: Path) -> None:
    """Writes the model's weights as they now are, under the names that they came with."""
    tensors = {}
    for key, name, rows, transposed in model.sources:
        layer = re.search(r"\.(\d+)\.", key)
        x = np.asarray((model.layers[int(layer[1])] if layer else model.weights)[name])[rows]
        tensors[key] = np.ascontiguousarray(x.T if transposed else x)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    for file in (model.folder / name for name in (*_SETTINGS, TEMPLATE, "tokenizer.json")):
        if file.exists():
            shutil.copyfile(file, folder / file.name)
    config = read_json(folder / "config.json")
    if config.pop("transformers_weights", None):  # It names the old file.
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def read_tensors(folder: Path, width: str | None = None) -> Tensors:
    tensors = Tensors(width)
    for file in (folder / name for name in weight_files(folder)):
        if not file.is_file():
            raise ValueError(f"the checkpoint lists {file}, which is missing; copy it again")
        try:
            with safe_open(file, "np") as opened:
                keys = opened.keys()
        except SafetensorError as error:
            raise ValueError(f"{file} cannot be read: {error}") from None
        for key in keys:
            short = key.removeprefix("transformer.").removeprefix("model.")
            tensors[short], tensors.keys_in_file[short] = file, key
    return tensors


def refuse(config: Config, *keys: str) -> None:
    for key in filter(config.get, keys):
        raise ValueError(f"config.json sets {key}, which these examples do not run")


def _activation(config: Config, key: str, default: str) -> str:
    if (name := config.get(key, default)) not in ACTIVATIONS:
        raise ValueError(
            f"config.json has the {key} {name!r}; these examples run {', '.join(ACTIVATIONS)}"
        )
    return name


def _gpt2(config: Config, tensors: Tensors) -> tuple[Network, Weights, list[Weights]]:
    heads = config["n_head"]
    size = config["n_embd"] // heads
    scaled = config.get("scale_attn_weights", True)
    by_depth = config.get("scale_attn_by_inverse_layer_idx", False)

    def layer(i: int) -> Weights:
        w = tensors.take("attention_norm", f"h.{i}.ln_1", bias=True)
        w |= tensors.take("mlp_norm", f"h.{i}.ln_2", bias=True)
        products = {
            "qkv": "attn.c_attn",
            "out": "attn.c_proj",
            "up": "mlp.c_fc",
            "down": "mlp.c_proj",
        }
        for name, source in products.items():  # GPT-2 stores them as [inputs, outputs].
            w |= tensors.take(name, f"h.{i}.{source}", bias=True, transposed=True)
        if by_depth or not scaled:
            w["scale"] = jnp.float32((size**-0.5 if scaled else 1) / (i + 1 if by_depth else 1))
        return w

    activation = _activation(config, "activation_function", "gelu_new")
    weights = tensors.take("tokens", "wte") | tensors.take("positions", "wpe")
    return (
        Gpt2(heads, size, config.get("layer_norm_epsilon", 1e-5), activation),
        weights | tensors.take("norm", "ln_f", bias=True),
        [layer(i) for i in range(config["n_layer"])],
    )


def _llama(config: Config, tensors: Tensors) -> tuple[Network, Weights, list[Weights]]:
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    kind = scaling.get("rope_type", scaling.get("type")) if isinstance(scaling, dict) else None
    if kind in ("dynamic", "longrope"):  # Cached keys would have to turn again as the text grows.
        raise ValueError(f"config.json has the rope_type {kind!r}, which these examples do not run")
    frequencies, attention_factor = jaxops.rope_frequencies(config)
    is_granite = config["model_type"] == "granitemoe"

    def layer(i: int) -> Weights:
        def products(name: str, part: str, *sources: str) -> Weights:
            bias = bool(config.get("mlp_bias" if part == "mlp" else "attention_bias"))
            return tensors.take(name, *(f"layers.{i}.{part}.{s}_proj" for s in sources), bias=bias)

        w = tensors.take("attention_norm", f"layers.{i}.input_layernorm")
        w |= tensors.take("mlp_norm", f"layers.{i}.post_attention_layernorm")
        w |= products("qkv", "self_attn", "q", "k", "v") | products("out", "self_attn", "o")
        if not is_granite:
            return w | products("up", "mlp", "gate", "up") | products("down", "mlp", "down")
        block = f"layers.{i}.block_sparse_moe"
        # A router is small, and its rounding errors would change which experts run.
        w |= tensors.take("router", f"{block}.router.layer", exact=True)
        w |= tensors.take("up", f"{block}.input_linear")
        return w | tensors.take("down", f"{block}.output_linear")

    network = Llama(
        config.get("num_key_value_heads") or heads,
        size,
        config.get("rms_norm_eps", 1e-6),
        _activation(config, "hidden_act", "silu"),
        tuple(frequencies.tolist()),
        attention_factor,
    )
    if is_granite:
        multipliers = Multipliers(
            config.get("embedding_multiplier", 1.0),
            config.get("attention_multiplier", 1.0) * size**0.5,
            config.get("residual_multiplier", 1.0),
            1 / config.get("logits_scaling", 1.0),
        )
        network = network._replace(experts=config["num_experts_per_tok"], multipliers=multipliers)
    weights = tensors.take("tokens", "embed_tokens") | tensors.take("norm", "norm")
    return network, weights, [layer(i) for i in range(config["num_hidden_layers"])]


_READERS = {"gpt2": _gpt2, "llama": _llama, "granitemoe": _llama}
