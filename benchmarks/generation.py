"""Greedy generation by `examples/generate.py`, beside transformers where that is installed."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import torch_process
from benchmarks.torch_worker import seconds_per_call
from examples import checkpoints, generate

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _TOKENS = "The lighthouse keeper climbed the stairs and", 64


def report(rounds: int) -> Iterator[str]:
    """Yields a table of tokens a second, with the prompt's time and without compiling."""
    stored = checkpoints.load(_MODEL)
    weights, layers = jax.tree.map(lambda x: x.astype(jnp.float32), (stored.weights, stored.layers))
    models = {
        "bfloat16, as stored": stored,
        "float32": stored._replace(weights=weights, layers=layers),
    }
    prompt = stored.encode(_PROMPT)

    def ours(model: Any) -> list[int]:
        return [int(tokens[0]) for tokens, _ in generate.generate(model, [prompt], _TOKENS)]

    tokens = {("jaxops", name): ours(model) for name, model in models.items()}
    turns: dict[tuple[str, str], Callable[[], float]] = {
        ("jaxops", name): functools.partial(seconds_per_call, functools.partial(ours, model), 0)
        for name, model in models.items()
    }
    with torch_process("transformers") as single, torch_process("transformers") as half:
        for dtype, torch in {"float32": single, "bfloat16": half}.items():
            if torch is not None:
                keywords = {"model": _MODEL, "dtype": dtype, "tokens": _TOKENS}
                request = "benchmarks.generation_torch:greedy", [np.array([prompt])], keywords
                tokens["transformers", dtype] = torch.ask("load", *request)[0].tolist()
                turns["transformers", dtype] = functools.partial(torch.ask, "time", 0)
        times: dict[tuple[str, str], list[float]] = {name: [] for name in turns}
        for _ in range(rounds):
            for name, turn in turns.items():
                time.sleep(0.1)  # The last contender's threads stop spinning.
                times[name].append(turn())

    first = next(iter(turns))
    yield f"| SmolLM2-135M, {_TOKENS} tokens | weights | tokens a second | same tokens |"
    yield "| --- | --- | --: | --- |"
    for name, seconds in times.items():
        same = "yes" if tokens[name] == tokens[first] else "no"
        yield f"| {' | '.join(name)} | {_TOKENS / statistics.median(seconds):.1f} | {same} |"
    if single is None:
        yield "\ntransformers was not found. Install it, or name its Python in TORCH_PYTHON."
