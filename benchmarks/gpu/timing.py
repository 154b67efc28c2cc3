"""Times calls that run asynchronously on a GPU, and prints tables of them."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

# Long enough to hide the cost of one synchronization, and for the GPU to reach its working clock.
_ROUND_SECONDS = 0.1
_ROUNDS = 5


def seconds_per_call(
    call: Callable[[], Any], tiny: bool, wait: Callable[[Any], Any] = jax.block_until_ready
) -> float:
    """Returns the median over several rounds, each of which queues many calls and waits once."""

    def one_round(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    first = one_round(1)  # It may compile.
    if tiny:
        return first
    calls = max(1, round(_ROUND_SECONDS / one_round(3)))
    return statistics.median(one_round(calls) for _ in range(_ROUNDS))


def print_header(title: str, columns: Sequence[str]) -> None:
    print(f"\n## {title}\n")
    print_row(columns)
    print_row(["---"] + ["--:"] * (len(columns) - 1))


def print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
