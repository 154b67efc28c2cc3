"""Streams greedy text from GPT-2, Llama or Granite, for a batch of prompts, with a KV cache.

    python examples/generate.py "The lighthouse keeper" "Once upon a time, in a small town,"
    python examples/generate.py --model HuggingFaceTB/SmolLM2-135M-Instruct --chat \\
        --weights int8 "What is the capital of Peru?"

`--model` is a name on Hugging Face, or a folder with config.json, tokenizer.json and safetensors.
"""

import argparse
import functools
import shutil
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops

if not __package__:  # Run as a script, from any folder.
    sys.path.insert(0, str(Path(__file__).parents[1]))

from examples.lm import chat
from examples.lm.checkpoints import Model, load
from examples.lm.models import Network, Weights, head

# The steps of one call. Each call from Python costs about as much as a tenth of a step.
_BURST = 8


def _positions(length: int, position: Array, padding: Array) -> Array:
    """Counts each sequence's tokens from its own first one."""
    return jnp.maximum(position + jnp.arange(length) - padding[:, None], 0)


@functools.partial(jax.jit, static_argnums=0)
def _embed(network: Network, w: Weights, tokens: Array, position: Array, padding: Array) -> Array:
    return network.embed(w, tokens, _positions(tokens.shape[1], position, padding))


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


# For the prompts all layers share this program, so that the first token comes soon.
_read_prompts = jax.jit(_layer, static_argnums=0, donate_argnums=3)


@functools.partial(jax.jit, static_argnums=0)
def _choose(network: Network, w: Weights, x: Array) -> tuple[Array, Array]:
    logits = network.logits(w, x[:, -1])
    return jaxops.argmax(logits, axis=-1), logits


@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _decode(
    network: Network,
    w: Weights,
    layers: list[Weights],
    caches: list[list[Array]],
    tokens: Array,
    position: Array,
    padding: Array,
    steps: Array,
) -> tuple[Array, Array, list[list[Array]]]:
    """Goes on from `tokens` `[B]`. Returns `_BURST` steps' tokens and logits, and the caches.

    Only the first `steps` are computed.
    """

    def step(i: Array, state: Any) -> Any:
        last, chosen, logits, caches = state
        x = _embed(network, w, last[:, None], position + i, padding)
        for n, layer in enumerate(layers):
            x, caches[n] = _layer(network, layer, x, caches[n], position + i, padding)
        last, own = _choose(network, w, x)
        return last, chosen.at[i].set(last), logits.at[i].set(own), caches

    shape = _BURST, len(tokens)
    empty = jnp.zeros(shape, tokens.dtype), jnp.zeros((*shape, head(w).shape[0]), jnp.float32)
    return lax.fori_loop(0, steps, step, (tokens, *empty, caches))[1:]


def generate(
    model: Model, prompts: Sequence[Sequence[int]], steps: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields, step by step, each prompt's next token and the logits that chose it."""
    longest = max(map(len, prompts))
    if not all(prompts) or longest + steps > model.context:
        raise ValueError(
            f"each prompt needs a token, and all must end within {model.context} tokens"
        )
    if steps < 1:
        return
    padding = np.array([longest - len(prompt) for prompt in prompts], np.int32)
    tokens = np.array([[0] * (longest - len(prompt)) + list(prompt) for prompt in prompts])
    network, w, start = model.network, model.weights, np.int32(0)
    shape = (len(prompts), longest + steps, network.key_heads, network.head_size)
    caches = [[jnp.zeros(shape, jnp.float32) for _ in "kv"] for _ in model.layers]

    x = _embed(network, w, tokens, start, padding)
    for i, layer in enumerate(model.layers):
        x, caches[i] = _read_prompts(network, layer, x, caches[i], start, padding)
    tokens, first = map(np.asarray, _choose(network, w, x))
    yield tokens, first

    done = 1
    while done < steps:
        count = min(_BURST, steps - done, done)  # Short bursts at first, for a short answer.
        position = np.int32(longest + done - 1)
        *found, caches = _decode(network, w, model.layers, caches, tokens, position, padding, count)
        chosen, logits = (np.asarray(x)[:count] for x in found)
        yield from zip(chosen, logits, strict=True)
        tokens, done = chosen[-1], done + count


def _texts(
    model: Model, prompts: Sequence[str], steps: int, is_chat: bool, clock: list[tuple[float, int]]
) -> Iterator[list[str]]:
    """Yields every prompt's text so far, or in a chat its reply, until all have ended.

    `clock` gains each step's time, and the number of prompts that it served.
    """
    given = [chat.encode(model, text) if is_chat else model.encode(text) for text in prompts]
    rows, running = [[] if is_chat else list(row) for row in given], set(range(len(given)))
    for tokens, _ in generate(model, given, steps):
        clock.append((time.perf_counter(), len(running)))
        chosen = tokens.tolist()
        running = {i for i in running if chosen[i] not in model.end_tokens}
        if len(clock) == 1:
            for i in sorted(set(range(len(rows))) - running):
                print(chat.ended_at_once(i + 1, is_chat), file=sys.stderr)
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
    parser.add_argument("--weights", choices=["int8", "int4"], help="quantize them on loading")
    parser.add_argument("--chat", action="store_true", help="use the model's chat template")
    args = parser.parse_args(argv)
    clock: list[tuple[float, int]] = []
    try:
        model = load(args.model, args.weights)
        start = time.perf_counter()
        _stream(_texts(model, args.prompts, max(args.tokens, 0), args.chat, clock))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")
    if clock:
        print(f"\n{_report(start, clock)}", file=sys.stderr)


if __name__ == "__main__":
    main()
