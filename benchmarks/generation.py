"""Greedy generation by `examples/generate.py`, beside transformers where that is installed."""

import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from benchmarks.harness import torch_process
from benchmarks.torch_worker import peak_mib, seconds_per_call
from examples import generate
from examples.lm import checkpoints

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _TOKENS = "The lighthouse keeper climbed the stairs and", 64
_STORED = "bfloat16, as stored"


def _load(weights: str) -> checkpoints.Model:
    model = checkpoints.load(_MODEL)
    if weights == _STORED:
        return model
    outer, layers = jax.tree.map(lambda x: x.astype(weights), (model.weights, model.layers))
    return model._replace(weights=outer, layers=layers)


def _greedy(model: checkpoints.Model, prompt: list[int]) -> list[int]:
    return [int(tokens[0]) for tokens, _ in generate.generate(model, [prompt], _TOKENS)]


def _peak_of_a_run(prompt: list[int], weights: str) -> float:
    _greedy(_load(weights), prompt)
    return peak_mib()


def report(rounds: int) -> Iterator[str]:
    """Yields a table of tokens a second, with the prompt's time and without compiling."""
    models = {name: _load(name) for name in (_STORED, "float32")}
    prompt = models[_STORED].encode(_PROMPT)
    ours = {("jaxops", name): functools.partial(_greedy, m, prompt) for name, m in models.items()}
    tokens = {name: run() for name, run in ours.items()}
    # A fresh process for each, as transformers has.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        peaks = {name: pool.submit(_peak_of_a_run, prompt, name[1]).result() for name in ours}
    turns: dict[tuple[str, str], Callable[[], float]] = {
        name: functools.partial(seconds_per_call, run, 0) for name, run in ours.items()
    }
    with torch_process("transformers") as single, torch_process("transformers") as half:
        for dtype, torch in {"float32": single, "bfloat16": half}.items():
            if torch is not None:
                keywords = {"model": _MODEL, "dtype": dtype, "tokens": _TOKENS}
                request = "benchmarks.generation_torch:greedy", [np.array([prompt])], keywords
                tokens["transformers", dtype] = torch.ask("load", *request)[0].tolist()
                turns["transformers", dtype] = functools.partial(torch.ask, "time", 0)
                peaks["transformers", dtype] = torch.ask("peak")
        times: dict[tuple[str, str], list[float]] = {name: [] for name in turns}
        for _ in range(rounds):
            for name, turn in turns.items():
                time.sleep(0.1)  # The last contender's threads stop spinning.
                times[name].append(turn())

    first = next(iter(turns))
    yield f"| SmolLM2-135M, {_TOKENS} tokens | weights | tokens a second | peak MiB | same tokens |"
    yield "| --- | --- | --: | --: | --- |"
    for name, seconds in times.items():
        same = "yes" if tokens[name] == tokens[first] else "no"
        rate = _TOKENS / statistics.median(seconds)
        yield f"| {' | '.join(name)} | {rate:.1f} | {peaks[name]:.0f} | {same} |"
    if single is None:
        yield "\ntransformers was not found. Install it, or name its Python in TORCH_PYTHON."
