"""Times a case beside its peers: same data, results compared, turns interleaved."""

import contextlib
import dataclasses
import os
import pickle
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.torch_worker import seconds_per_call

OURS = "jaxops"
# Long enough for the idle threads of the last contender to stop spinning.
_SETTLE_SECONDS = 0.02
# Many short turns, since a shared machine's speed drifts within a second.
_TURN_SECONDS = 0.05


@dataclasses.dataclass(frozen=True)
class Case:
    """One row of a benchmark.

    Attributes:
        name: the row's label.
        inputs: makes the arguments, as NumPy arrays, from a random generator.
        ours: the jaxops call. It is jitted, as are `peers` and `yardsticks`.
        peers: JAX functions that compute the same. The first is the baseline.
        floor: the target for the speed-up over the baseline.
        numpy: a NumPy function that computes the same.
        torch: "module:factory", and keywords for it. The factory takes the inputs as tensors and
            returns a call without arguments. Its module must not import JAX.
        onnx: takes the inputs, and returns a call of ONNX Runtime without arguments.
        yardsticks: JAX functions that are timed and not compared, such as one read of the input.
        flops: the useful floating-point operations in one call.
        tolerance: the largest error allowed, as a share of the result's largest magnitude.
        compared: gives what to compare of a result, if not all of it. It is not timed.
        jit: false if the JAX functions are compiled already, as those must be that keep a state.
        against: contenders of which the fastest is the baseline, in place of the first peer.
    """

    name: str
    inputs: Callable[[np.random.Generator], Sequence[Any]]
    ours: Callable[..., Any]
    peers: Mapping[str, Callable[..., Any]]
    floor: float | None = None
    numpy: Callable[..., Any] | None = None
    torch: tuple[str, Mapping[str, Any]] | None = None
    onnx: Callable[..., Callable[[], Any]] | None = None
    yardsticks: Mapping[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    flops: float | None = None
    tolerance: float = 1e-4
    compared: Callable[[Any], Any] = lambda result: result
    jit: bool = True
    against: Sequence[str] = ()


class TorchProcess:
    """A `torch_worker` under the given Python."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdin is not None
        assert process.stdout is not None
        self._requests, self._replies = process.stdin, process.stdout
        self.version: str = pickle.load(self._replies)

    def ask(self, *request: Any) -> Any:
        """Sends one request, and returns the reply."""
        pickle.dump(request, self._requests)
        self._requests.flush()
        return pickle.load(self._replies)


@contextlib.contextmanager
def torch_process(package: str = "torch") -> Iterator[TorchProcess | None]:
    """Starts PyTorch under `TORCH_PYTHON` or this Python. Yields None if it lacks `package`."""
    python = os.environ.get("TORCH_PYTHON") or sys.executable
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec({package!r}))"
    if subprocess.run([python, "-c", probe], check=False).returncode:
        yield None
        return
    command, root = [python, "-m", "benchmarks.torch_worker"], Path(__file__).parents[1]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as p:
        yield TorchProcess(p)


def pin_xla_threads() -> None:
    """Gives each XLA worker a core of its own. Linux otherwise often leaves two on one core."""
    if not hasattr(os, "sched_setaffinity"):
        return
    jax.block_until_ready(jnp.ones((256, 256)) @ jnp.ones((256, 256)))  # Starts the workers.
    cores = sorted(os.sched_getaffinity(0))
    tasks = sorted(Path("/proc/self/task").iterdir())
    workers = [int(t.name) for t in tasks if "XLAEigen" in (t / "comm").read_text()]
    for i, worker in enumerate(workers):
        os.sched_setaffinity(worker, {cores[i % len(cores)]})


def measure(case: Case, torch: TorchProcess | None = None, rounds: int = 11) -> dict[str, float]:
    """Returns each contender's seconds per call: the median over `rounds` interleaved turns."""
    inputs = case.inputs(np.random.default_rng(0))
    arrays = jax.tree.map(jnp.asarray, list(inputs))

    def jitted(function: Callable[..., Any]) -> Callable[[], Any]:
        compiled = jax.jit(function) if case.jit else function
        return lambda: jax.block_until_ready(compiled(*arrays))

    calls = {name: jitted(f) for name, f in {OURS: case.ours, **case.peers}.items()}
    if (numpy := case.numpy) is not None:
        calls["NumPy"] = lambda: numpy(*inputs)
    if case.onnx is not None:
        calls["ONNX Runtime"] = case.onnx(*inputs)
    results = {name: call() for name, call in calls.items()}
    for name, function in case.yardsticks.items():
        calls[name] = jitted(function)
        calls[name]()
    turns: dict[str, Callable[[], float]] = {
        name: lambda call=call: seconds_per_call(call, _TURN_SECONDS)  # type: ignore[misc]
        for name, call in calls.items()
    }
    if torch is not None and case.torch is not None:
        # Plain NumPy has no bfloat16, so such a factory casts its inputs itself.
        plain = [x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for x in inputs]
        results["PyTorch"] = torch.ask("load", case.torch[0], plain, dict(case.torch[1]))
        turns["PyTorch"] = lambda: torch.ask("time", _TURN_SECONDS)
    for name, result in results.items():
        _check_agreement(case, name, case.compared(results[OURS]), case.compared(result))

    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            time.sleep(_SETTLE_SECONDS)
            times[name].append(turn())
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _check_agreement(case: Case, peer: str, ours: Any, theirs: Any) -> None:
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        exact = not jnp.issubdtype(a.dtype, jnp.inexact)
        a, b = np.asarray(a).astype(np.float64), np.asarray(b).astype(np.float64)
        error, limit = np.abs(a - b).max(), 0 if exact else case.tolerance * np.abs(b).max()
        if a.shape != b.shape or not error <= limit:
            raise AssertionError(f"{case.name}: {peer} differs from {OURS} by {error:.3g}")
