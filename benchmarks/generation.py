"""Greedy generation by `examples/generate.py`, beside llama.cpp and transformers if installed.

declaration.txt is the start of the United States Declaration of Independence, in the public domain.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.harness import TorchProcess, pin_xla_threads, torch_process
from benchmarks.torch_worker import peak_mib
from examples import generate
from examples.lm import checkpoints

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT, _STEPS, _LONG_PROMPT = "The lighthouse keeper climbed the stairs and", 128, 512
_TEXT = Path(__file__).with_name("declaration.txt")
# Our weights, and llama.cpp's of the same size.
_WIDTHS = {"bfloat16": "F16", "int8": "Q8_0", "int4": "Q4_0"}
_MOST_ROUNDS = 5

# Takes whether to give the perplexity. Returns one run's measurements by name.
_Turn = Callable[[bool], dict[str, Any]]


@functools.cache
def _load(width: str) -> checkpoints.Model:
    return checkpoints.load(_MODEL, None if width == "bfloat16" else width)


def _perplexity(model: checkpoints.Model, text: list[int]) -> float:
    network, tokens, positions = model.network, jnp.array([text[:-1]]), jnp.arange(len(text) - 1)

    def attend(query: Any, key: Any, value: Any, scale: Any) -> Any:
        return jaxops.dot_product_attention(query, key, value, scale=scale, is_causal=True)

    layer = jax.jit(lambda w, x: network.layer(w, x, positions[None], attend))
    x = network.embed(model.weights, tokens, positions[None])
    for w in model.layers:
        x = layer(w, x)
    losses = jaxops.cross_entropy(network.logits(model.weights, x[0]), np.array(text[1:]))
    return float(jnp.exp(losses.mean()))


def _measure(width: str, prompt: list[int], text: list[int], scores: bool) -> dict[str, Any]:
    """Runs in a process for this width. The peak is that of loading, compiling and decoding."""
    model = _load(width)
    steps = generate.generate(model, [prompt], _STEPS + 1)
    tokens, start = [int(next(steps)[0][0])], time.perf_counter()
    tokens += [int(chosen[0]) for chosen, _ in steps]
    found = {"decoding": _STEPS / (time.perf_counter() - start), "tokens": tokens}
    found["peak"], start = peak_mib(), time.perf_counter()
    next(generate.generate(model, [text[:_LONG_PROMPT]], 1))
    found["prompt"] = _LONG_PROMPT / (time.perf_counter() - start)
    return found | ({"perplexity": _perplexity(model, text)} if scores else {})


def _ours(pool: ProcessPoolExecutor, *arguments: Any) -> dict[str, Any]:
    return pool.submit(_measure, *arguments).result()


def _llama_cpp(python: str, request: dict[str, Any], scores: bool) -> dict[str, Any]:
    command = [python, "-m", "benchmarks.generation_llama_cpp"]
    given = json.dumps(request | {"steps": _STEPS, "long": _LONG_PROMPT, "scores": scores})
    root = Path(__file__).parents[1]
    done = subprocess.run(
        command, input=given, cwd=root, capture_output=True, text=True, check=True
    )
    return json.loads(done.stdout)


def _transformers(torch: TorchProcess, prompt: list[int]) -> _Turn:
    """Its time includes the short prompt's, which is about that of one more step."""
    keywords = {"model": _MODEL, "dtype": "float32", "tokens": _STEPS + 1}
    chosen = torch.ask("load", "benchmarks.generation_torch:greedy", [np.array([prompt])], keywords)
    known = {"tokens": chosen[0].tolist(), "peak": torch.ask("peak")}
    return lambda _: known | {"decoding": (_STEPS + 1) / torch.ask("time", 0)}


def _contenders(stack: contextlib.ExitStack) -> dict[tuple[str, str], _Turn]:
    model, python = checkpoints.load(_MODEL), os.environ.get("LLAMA_PYTHON") or sys.executable
    prompt, text = model.encode(_PROMPT), model.encode(_TEXT.read_text())
    probe = subprocess.run([python, "-c", "import llama_cpp"], capture_output=True, check=False)
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    turns: dict[tuple[str, str], _Turn] = {}
    for width, kind in _WIDTHS.items():
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pin_xla_threads)
        turns["jaxops", width] = functools.partial(
            _ours, stack.enter_context(pool), width, prompt, text
        )
        if probe.returncode == 0:
            from benchmarks import gguf_file

            gguf_file.write(model.folder, kind, folder / kind)
            request = {"file": str(folder / kind), "prompt": prompt, "text": text}
            turns["llama.cpp", kind] = functools.partial(_llama_cpp, python, request)
    if torch := stack.enter_context(torch_process("transformers")):
        turns["transformers", "float32"] = _transformers(torch, prompt)
    return turns


def report(rounds: int) -> Iterator[str]:
    """Yields a table of tokens a second without compiling, of peak memory and of perplexity."""
    with contextlib.ExitStack() as stack:
        turns = _contenders(stack)
        first = {name: turn(True) for name, turn in turns.items()}
        runs: dict[tuple[str, str], list[dict[str, Any]]] = {name: [] for name in turns}
        for _ in range(min(rounds, _MOST_ROUNDS)):
            for name, turn in turns.items():
                time.sleep(0.1)  # The last contender's threads stop spinning.
                runs[name].append(turn(False))

    yield (
        f"| SmolLM2-135M | weights | decoding, tokens a second | a prompt of {_LONG_PROMPT} "
        "| peak MiB | perplexity | same tokens |"
    )
    yield "| --- | --- | --: | --: | --: | --: | --- |"
    for name, once in first.items():
        rates = [
            f"{statistics.median(run[key] for run in runs[name]):.0f}" if key in once else ""
            for key in ("decoding", "prompt")
        ]
        perplexity = f"{once['perplexity']:.2f}" if "perplexity" in once else ""
        same = "yes" if once["tokens"] == first["jaxops", "bfloat16"]["tokens"] else "no"
        yield f"| {' | '.join([*name, *rates, format(once['peak'], '.0f'), perplexity, same])} |"
    present = {name for name, _ in turns}
    for peer, package, variable in [
        ("llama.cpp", "llama-cpp-python", "LLAMA_PYTHON"),
        ("transformers", "transformers", "TORCH_PYTHON"),
    ]:
        if peer not in present:
            yield f"\n{peer} was not found. Install {package}, or name its Python in {variable}."
