"""Times PyTorch in a process of its own, so that its threads never compete with XLA's.

It may run under another Python than the benchmark's, so it imports neither JAX nor jaxops.
Requests and replies are pickled over standard input and output.
"""

import importlib
import math
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def seconds_per_call(call: Callable[[], object], budget: float) -> float:
    """Returns the median time of `call`, over as many calls as fit in `budget` seconds."""
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return sorted(times)[len(times) // 2]


def peak_mib() -> float:
    """Returns this process's peak resident memory, on Linux. `ru_maxrss` counts its parent's."""
    if sys.platform != "linux":
        return math.nan
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


def _to_numpy(result: Any) -> list[Any]:
    results = result if isinstance(result, tuple | list) else [result]
    return [(y.float() if y.element_size() == 2 else y).detach().numpy() for y in results]


def main() -> None:
    """Answers ("load", factory, arrays, keywords) with results, ("time", budget) and ("peak",)."""
    torch = importlib.import_module("torch")

    def reply(value: object) -> None:
        pickle.dump(value, sys.stdout.buffer)
        sys.stdout.buffer.flush()

    reply(str(torch.__version__))
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        kind, *request = pickle.load(sys.stdin.buffer)
        if kind == "load":
            factory, arrays, keywords = request
            module, name = factory.split(":")
            build = getattr(importlib.import_module(module), name)
            call = build(*map(torch.tensor, arrays), **keywords)
            reply(_to_numpy(call()))
        elif kind == "peak":
            reply(peak_mib())
        else:
            reply(seconds_per_call(call, *request))


if __name__ == "__main__":
    main()
