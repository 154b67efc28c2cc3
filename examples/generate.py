"""Streams greedy text from GPT-2 or a Llama-style model, for a batch of prompts, with a KV cache.

    python examples/generate.py "The lighthouse keeper" "Once upon a time, in a small town,"
    python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct "The capital of Peru"

`--model` is a name on Hugging Face, or a folder with config.json, tokenizer.json and safetensors.
"""

import argparse
import functools
import json
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from jax import Array
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import jaxops

Weights = dict[str, Array]
# Takes a layer's query, key and value for the new tokens, and attends over all tokens so far.
Attend = Callable[[Array, Array, Array], Array]


class Gpt2(NamedTuple):
    """GPT-2: learned positions, layer norm, GELU."""

    key_heads: int
    head_size: int
    epsilon: float

    def embed(self, w: Weights, tokens: Array, positions: Array) -> Array:
        return w["wte.weight"][tokens] + w["wpe.weight"][positions]

    def layer(self, w: Weights, x: Array, positions: Array, attend: Attend) -> Array:
        def dense(name: str, x: Array) -> Array:
            return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

        qkv = dense("attn.c_attn", self.norm(w, "ln_1", x)).reshape(
            *x.shape[:2], -1, self.head_size
        )
        x += dense("attn.c_proj", attend(*jnp.split(qkv, 3, axis=2)).reshape(x.shape))
        return x + dense("mlp.c_proj", jax.nn.gelu(dense("mlp.c_fc", self.norm(w, "ln_2", x))))

    def logits(self, w: Weights, x: Array) -> Array:
        return self.norm(w, "ln_f", x) @ w["wte.weight"].T

    def norm(self, w: Weights, name: str, x: Array) -> Array:
        return jaxops.layer_norm(x, w[f"{name}.weight"], w[f"{name}.bias"], epsilon=self.epsilon)


class Llama(NamedTuple):
    """Llama: rotary positions, RMS norm, grouped heads, a gated SiLU."""

    key_heads: int
    head_size: int
    epsilon: float
    rope_base: float

    def embed(self, w: Weights, tokens: Array, positions: Array) -> Array:
        return w["embed_tokens.weight"][tokens]

    def layer(self, w: Weights, x: Array, positions: Array, attend: Attend) -> Array:
        def dense(name: str, x: Array) -> Array:
            return x @ w[f"{name}_proj.weight"].T

        h = self.norm(w, "input_layernorm", x)
        q, k, v = (
            dense(f"self_attn.{n}", h).reshape(*x.shape[:2], -1, self.head_size) for n in "qkv"
        )
        q, k = (jaxops.rope(y, positions, base=self.rope_base) for y in (q, k))
        x += dense("self_attn.o", attend(q, k, v).reshape(*x.shape[:2], -1))
        h = self.norm(w, "post_attention_layernorm", x)
        return x + dense("mlp.down", jax.nn.silu(dense("mlp.gate", h)) * dense("mlp.up", h))

    def logits(self, w: Weights, x: Array) -> Array:
        return self.norm(w, "norm", x) @ w.get("lm_head.weight", w["embed_tokens.weight"]).T

    def norm(self, w: Weights, name: str, x: Array) -> Array:
        return jaxops.rms_norm(x, w[f"{name}.weight"], epsilon=self.epsilon)


class Model(NamedTuple):
    """A loaded model, in float32."""

    network: Gpt2 | Llama
    weights: Weights
    layers: list[Weights]
    tokenizer: Tokenizer
    context: int
    end_token: int | None


def load(name: str) -> Model:
    """Loads a model from a folder, or else by its name on Hugging Face."""
    folder = Path(name)
    if not folder.is_dir():
        files = ["config.json", "tokenizer.json", "model*.safetensors"]
        folder = Path(snapshot_download(name, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())

    weights: Weights = {}
    layers: dict[int, Weights] = {}
    for file in folder.glob("model*.safetensors"):
        for key, array in load_file(file).items():
            key = key.removeprefix("transformer.").removeprefix("model.")
            target = weights
            if key.startswith(("h.", "layers.")):
                _, index, key = key.split(".", 2)
                target = layers.setdefault(int(index), {})
            target[key] = jnp.asarray(array.astype(np.float32))
    if not layers:
        raise ValueError(f"{folder} has no model.safetensors with transformer layers")
    return Model(
        _network(config),
        weights,
        [layers[i] for i in sorted(layers)],
        Tokenizer.from_file(str(folder / "tokenizer.json")),
        config.get("n_positions") or config["max_position_embeddings"],
        config.get("eos_token_id"),
    )


def _network(config: dict[str, Any]) -> Gpt2 | Llama:
    if config["model_type"] == "gpt2":
        heads = config["n_head"]
        return Gpt2(heads, config["n_embd"] // heads, config["layer_norm_epsilon"])
    rope = config.get("rope_parameters") or config
    scaled = config.get("rope_scaling") or rope.get("rope_type", "default") != "default"
    if config["model_type"] != "llama" or scaled or config.get("attention_bias"):
        raise ValueError(
            "this example runs gpt2 models, and llama ones with plain rotary positions"
        )
    heads = config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    key_heads = config.get("num_key_value_heads", heads)
    return Llama(key_heads, size, config["rms_norm_eps"], rope.get("rope_theta", 10000.0))


def _positions(length: int, position: Array, padding: Array) -> Array:
    """Counts each sequence's tokens from its own first one."""
    return jnp.maximum(position + jnp.arange(length) - padding[:, None], 0)


@functools.partial(jax.jit, static_argnums=0)
def _embed(
    network: Gpt2 | Llama, w: Weights, tokens: Array, position: Array, padding: Array
) -> Array:
    return network.embed(w, tokens, _positions(tokens.shape[1], position, padding))


# All layers share this one program, and each updates its own cache in place.
@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _layer(
    network: Gpt2 | Llama, w: Weights, x: Array, cache: list[Array], position: Array, padding: Array
) -> tuple[Array, list[Array]]:
    def attend(query: Array, key: Array, value: Array) -> Array:
        cache[0] = jaxops.update_cache(cache[0], key, position)
        cache[1] = jaxops.update_cache(cache[1], value, position)
        return jaxops.dot_product_attention(
            query, *cache, is_causal=True, query_offset=position, key_start=padding[:, None]
        )

    return network.layer(w, x, _positions(x.shape[1], position, padding), attend), cache


@functools.partial(jax.jit, static_argnums=0)
def _choose(network: Gpt2 | Llama, w: Weights, x: Array) -> tuple[Array, Array]:
    logits = network.logits(w, x[:, -1])
    return jaxops.argmax(logits, axis=-1), logits


def generate(
    model: Model, prompts: Sequence[Sequence[int]], steps: int
) -> Iterator[tuple[Array, Array]]:
    """Yields, step by step, each prompt's next token and the logits that chose it."""
    longest = max(map(len, prompts))
    if not all(prompts) or longest + steps > model.context:
        raise ValueError(
            f"each prompt needs a token, and all must end within {model.context} tokens"
        )
    padding = jnp.array([longest - len(prompt) for prompt in prompts])
    tokens = jnp.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
    network, position = model.network, 0
    shape = (len(prompts), longest + steps, network.key_heads, network.head_size)
    caches = [[jnp.zeros(shape), jnp.zeros(shape)] for _ in model.layers]

    for _ in range(steps):
        x = _embed(network, model.weights, tokens, position, padding)
        for i, layer in enumerate(model.layers):
            x, caches[i] = _layer(network, layer, x, caches[i], position, padding)
        position += tokens.shape[1]
        chosen, logits = _choose(network, model.weights, x)
        yield chosen, logits
        tokens = chosen[:, None]


def _texts(model: Model, prompts: Sequence[str], steps: int) -> Iterator[list[str]]:
    """Yields every prompt's text so far, until all have ended."""
    rows = [model.tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts]
    running = set(range(len(rows)))
    for tokens, _ in generate(model, [list(row) for row in rows], steps):
        chosen = tokens.tolist()
        running = {i for i in running if chosen[i] != model.end_token}
        for i in running:
            rows[i].append(chosen[i])
        # A character that spans tokens decodes to this mark until its last byte comes.
        yield [model.tokenizer.decode(row).rstrip("\ufffd") for row in rows]
        if not running:
            return


def _stream(batches: Iterator[list[str]]) -> None:
    """Redraws a line for each prompt on a terminal. In a pipe only the first one streams."""
    texts: list[str] = []
    live, shown = sys.stdout.isatty(), 0
    for texts in batches:
        if live:
            width = shutil.get_terminal_size().columns - 1
            lines = "".join(f"\x1b[K{' '.join(text.split())[-width:]}\n" for text in texts)
            print(f"{lines}\x1b[{len(texts)}A", end="", flush=True)
        else:
            print(texts[0][shown:], end="", flush=True)
            shown = len(texts[0])
    print("\x1b[J" * live + "\n\n".join(texts)[shown:])


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    defaults = ["The lighthouse keeper climbed the stairs and", "In 1969, engineers"]
    parser.add_argument("prompts", nargs="*", default=defaults)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=40, help="the most new tokens a prompt gets")
    args = parser.parse_args(argv)
    try:
        model = load(args.model)
        start = time.perf_counter()
        _stream(_texts(model, args.prompts, args.tokens))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    print(f"\n{time.perf_counter() - start:.1f} s, compiling included", file=sys.stderr)


if __name__ == "__main__":
    main()
