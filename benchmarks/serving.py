"""Continuous batching by `examples/lm/server.py`, beside padded static batches by `generate.py`."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from examples import generate
from examples.lm import checkpoints
from examples.lm.scheduler import Request
from examples.lm.server import Server

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REQUESTS, _BATCH, _PAGES = 64, 16, 256
# Each is drawn evenly in its logarithm, as most requests are short and a few are long.
_PROMPT_LENGTHS, _OUTPUT_LENGTHS = (8, 256), (8, 96)
_MOST_ROUNDS = 3
_TEXT = (
    "The harbour town woke early. Fishing boats left before dawn, the bakery lit its ovens, and "
    "the first train brought newspapers from the capital. By noon the market was full of people "
    "who had come down from the hills to sell cheese, wool and honey, and to hear the news. "
)

# A prompt, and the number of tokens to add to it.
_Job = tuple[list[int], int]
# Each job's tokens, and the most tokens that the cache held.
_Outcome = tuple[list[list[int]], int]


def _jobs(model: checkpoints.Model) -> list[_Job]:
    """Each prompt starts with its own number, so that no page is shared."""
    rng = np.random.default_rng(0)
    prompts, outputs = (
        np.exp(rng.uniform(np.log(low), np.log(high), _REQUESTS)).round().astype(int).tolist()
        for low, high in (_PROMPT_LENGTHS, _OUTPUT_LENGTHS)
    )
    return [
        (model.encode(f"{i}. {_TEXT[rng.integers(len(_TEXT)) :]}{_TEXT * 6}")[:length], output)
        for i, (length, output) in enumerate(zip(prompts, outputs, strict=True))
    ]


def _continuous(model: checkpoints.Model, jobs: Sequence[_Job]) -> _Outcome:
    server, requests = Server(model, _PAGES, batch=_BATCH), [Request(*job) for job in jobs]
    for _ in server.serve(requests):
        pass
    return [r.output for r in requests], server.scheduler.peak_pages * server.scheduler.page_size


def _static(model: checkpoints.Model, jobs: Sequence[_Job], order: Sequence[int]) -> _Outcome:
    outputs: list[list[int]] = [[] for _ in jobs]
    held = 0
    for first in range(0, len(jobs), _BATCH):
        members = order[first : first + _BATCH]
        prompts, counts = zip(*(jobs[i] for i in members), strict=True)
        tokens = np.array([step for step, _ in generate.generate(model, prompts, max(counts))])
        for i, column, count in zip(members, tokens.T, counts, strict=True):
            outputs[i] = column[:count].tolist()
        held = max(held, len(members) * (max(map(len, prompts)) + max(counts)))
    return outputs, held


def report(rounds: int) -> Iterator[str]:
    """Yields a table of new tokens a second, with the prompts' time and without compiling."""
    # No token ends a request, so that every contender does the same work.
    model = checkpoints.load(_MODEL)._replace(end_tokens=frozenset())
    jobs = _jobs(model)
    by_length = sorted(range(len(jobs)), key=lambda i: len(jobs[i][0]))
    contenders: dict[str, Callable[[], _Outcome]] = {
        "continuous, on pages": lambda: _continuous(model, jobs),
        "static, in order of arrival": lambda: _static(model, jobs, range(len(jobs))),
        "static, sorted by the prompt's length": lambda: _static(model, jobs, by_length),
    }
    outcomes = {name: run() for name, run in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(min(rounds, _MOST_ROUNDS)):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)

    ours, tokens = next(iter(contenders)), sum(count for _, count in jobs)
    token_bytes = Server(model, pages=1, page_size=1).page_bytes
    yield f"SmolLM2-135M: {sum(len(p) for p, _ in jobs)} tokens of prompts, and {tokens} new ones\n"
    yield f"| batches of {_BATCH} | tokens a second | time over ours | cache, MiB | same tokens |"
    yield "| --- | --: | --: | --: | --: |"
    for name, (outputs, held) in outcomes.items():
        seconds = statistics.median(times[name])
        same = sum(a == b for a, b in zip(outputs, outcomes[ours][0], strict=True))
        yield (
            f"| {name} | {tokens / seconds:.1f} | {seconds / statistics.median(times[ours]):.2f}x "
            f"| {held * token_bytes / 2**20:.0f} | {same} of {len(jobs)} |"
        )
