"""Streams greedy text from GPT-2 or a Llama-style model, for a batch of prompts, with a KV cache.

    python examples/generate.py "The lighthouse keeper" "Once upon a time, in a small town,"
    python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct "The capital of Peru"

`--model` is a name on Hugging Face, or a folder with config.json, tokenizer.json and safetensors.
"""

import argparse
import functools
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops

if not __package__:  # Run as a script, from any folder.
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.lm.checkpoints import Model, load
from examples.lm.models import Network, Weights


def _positions(length: int, position: Array, padding: Array) -> Array:
    """Counts each sequence's tokens from its own first one."""
    return jnp.maximum(position + jnp.arange(length) - padding[:, None], 0)


@functools.partial(jax.jit, static_argnums=0)
def _embed(network: Network, w: Weights, tokens: Array, position: Array, padding: Array) -> Array:
    return network.embed(w, tokens, _positions(tokens.shape[1], position, padding))


# All layers share this one program, and each updates its own cache in place.
@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _layer(
    network: Network, w: Weights, x: Array, cache: list[Array], position: Array, padding: Array
) -> tuple[Array, list[Array]]:
    def attend(query: Array, key: Array, value: Array, scale: Array | None) -> Array:
        cache[0] = jaxops.update_cache(cache[0], key, position)
        cache[1] = jaxops.update_cache(cache[1], value, position)
        return jaxops.dot_product_attention(
            query,
            cache[0],
            cache[1],
            scale=scale,
            is_causal=True,
            query_offset=position,
            key_start=padding[:, None],
        )

    return network.layer(w, x, _positions(x.shape[1], position, padding), attend), cache


@functools.partial(jax.jit, static_argnums=0)
def _choose(network: Network, w: Weights, x: Array) -> tuple[Array, Array]:
    logits = network.logits(w, x[:, -1:])
    return jaxops.argmax(logits, axis=-1), logits[:, 0]


def generate(
    model: Model, prompts: Sequence[Sequence[int]], steps: int
) -> Iterator[tuple[np.ndarray, Array]]:
    """Yields, step by step, each prompt's next token and the logits that chose it."""
    longest = max(map(len, prompts))
    if not all(prompts) or longest + steps > model.context:
        raise ValueError(
            f"each prompt needs a token, and all must end within {model.context} tokens"
        )
    padding = jnp.array([longest - len(prompt) for prompt in prompts])
    tokens = jnp.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
    network, written = model.network, 0
    shape = (len(prompts), longest + steps, network.key_heads, network.head_size)
    caches = [[jnp.zeros(shape, jnp.float32) for _ in "kv"] for _ in model.layers]

    for _ in range(steps):
        position = jax.device_put(np.int32(written))
        x = _embed(network, model.weights, tokens, position, padding)
        for i, layer in enumerate(model.layers):
            x, caches[i] = _layer(network, layer, x, caches[i], position, padding)
        written += tokens.shape[1]
        tokens, logits = _choose(network, model.weights, x)
        yield np.asarray(tokens)[:, 0], logits


def _texts(
    model: Model, prompts: Sequence[str], steps: int, clock: list[tuple[float, int]]
) -> Iterator[list[str]]:
    """Yields every prompt's text so far, until all have ended.

    `clock` gains each step's time, and the number of prompts that it served.
    """
    rows = [model.encode(prompt) for prompt in prompts]
    running = set(range(len(rows)))
    for tokens, _ in generate(model, [list(row) for row in rows], steps):
        clock.append((time.perf_counter(), len(running)))
        chosen = tokens.tolist()
        running = {i for i in running if chosen[i] not in model.end_tokens}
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


def _report(start: float, clock: Sequence[tuple[float, int]]) -> str:
    """The first step reads the prompts, and the second is the first to decode. Both compile."""
    ready = clock[:2][-1][0]
    report = f"{ready - start:.1f} s to compile and read the prompts"
    if tokens := sum(count for _, count in clock[2:]):
        report += f", then {tokens / (clock[-1][0] - ready):.1f} tokens a second"
    return report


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
    clock: list[tuple[float, int]] = []
    try:
        model = load(args.model)
        start = time.perf_counter()
        _stream(_texts(model, args.prompts, max(args.tokens, 0), clock))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    if clock:
        print(f"\n{_report(start, clock)}", file=sys.stderr)


if __name__ == "__main__":
    main()
