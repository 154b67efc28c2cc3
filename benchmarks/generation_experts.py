"""Greedy generation by a mixture of experts, beside transformers if it is installed.

It downloads 2.7 GB, and transformers in float32 needs 8 GB of memory.
"""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from benchmarks.harness import pin_xla_threads, torch_process
from benchmarks.torch_worker import peak_mib
from examples import generate
from examples.lm import checkpoints, files

_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
_PROMPT, _TOKENS, _MOST_ROUNDS = "The lighthouse keeper climbed the stairs and", 64, 3
# The contenders of a group are in memory together, and take turns.
_GROUPS = (
    [("jaxops", "bfloat16"), ("transformers", "bfloat16")],
    [("jaxops", "int8"), ("jaxops", "int4")],
    [("transformers", "float32")],
)


class _Run(NamedTuple):
    """The time includes the short prompt's. The peak is the process's, in MiB."""

    tokens: list[int]
    seconds: float
    peak: float


@functools.cache
def _load(width: str) -> checkpoints.Model:
    return checkpoints.load(_MODEL, None if width == "bfloat16" else width)


def _generate(width: str, prompt: list[int]) -> _Run:
    model, start = _load(width), time.perf_counter()
    tokens = [int(chosen[0]) for chosen, _ in generate.generate(model, [prompt], _TOKENS)]
    return _Run(tokens, time.perf_counter() - start, peak_mib())


def _start(
    stack: contextlib.ExitStack, name: str, width: str, prompt: list[int]
) -> Callable[[], _Run] | None:
    """Loads a contender in a process of its own, and runs it once. Returns its turn."""
    if name == "jaxops":
        pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), pin_xla_threads)
        stack.enter_context(pool).submit(_generate, width, prompt).result()
        return lambda: pool.submit(_generate, width, prompt).result()
    if (torch := stack.enter_context(torch_process("transformers"))) is None:
        return None
    keywords = {"model": _MODEL, "dtype": width, "tokens": _TOKENS}
    (tokens,) = torch.ask(
        "load", "benchmarks.generation_torch:greedy", [np.array([prompt])], keywords
    )
    return lambda: _Run(tokens.tolist(), torch.ask("time", 0), torch.ask("peak"))


def _race(
    group: Sequence[tuple[str, str]], prompt: list[int], rounds: int
) -> dict[tuple[str, str], _Run]:
    runs: dict[tuple[str, str], list[_Run]] = {}
    with contextlib.ExitStack() as stack:
        turns = {name: turn for name in group if (turn := _start(stack, *name, prompt))}
        for _ in range(rounds):
            for name, turn in turns.items():
                time.sleep(0.1)  # The last contender's threads stop spinning.
                runs.setdefault(name, []).append(turn())
    return {
        name: own[-1]._replace(seconds=statistics.median(run.seconds for run in own))
        for name, own in runs.items()
    }


def report(rounds: int) -> Iterator[str]:
    """Yields a table. The target is twice the rate of transformers, with its float32 tokens."""
    tokenizer = Tokenizer.from_file(str(files.find(_MODEL, ["tokenizer.json"]) / "tokenizer.json"))
    prompt = tokenizer.encode(_PROMPT).ids
    runs: dict[tuple[str, str], _Run] = {}
    for group in _GROUPS:
        runs |= _race(group, prompt, min(rounds, _MOST_ROUNDS))
    yield "| Granite 3.1 1B-A400M | weights | tokens a second | peak MiB | same tokens |"
    yield "| --- | --- | --: | --: | --- |"
    for (name, width), run in sorted(runs.items()):
        same = "yes" if run.tokens == runs["jaxops", "bfloat16"].tokens else "no"
        yield f"| {name} | {width} | {_TOKENS / run.seconds:.1f} | {run.peak:.0f} | {same} |"
    if ("transformers", "float32") not in runs:
        yield "\ntransformers was not found. Install it, or name its Python in TORCH_PYTHON."
