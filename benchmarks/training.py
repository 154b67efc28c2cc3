"""Whole programs of `examples/` beside the same on stock JAX: a step of training, and compiling."""

import statistics
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from benchmarks.harness import torch_process
from examples.finetune import Run
from examples.lm import checkpoints, stock, training
from examples.lm.models import Network, Weights

_MODEL, _RATE = "HuggingFaceTB/SmolLM2-135M-Instruct", 1e-4
_LENGTH, _MOST_ROUNDS, _LAYERS = 1024, 5, 24
_FLOOR = 1.35
_LIBRARIES: dict[str, ModuleType] = {"jaxops": jaxops, "stock JAX": stock}


def _seconds_to_compile(network: Network, layer: Weights, with_gradient: bool) -> float:
    """The layers are not scanned, so each is compiled."""

    def model(x: Array, layers: list[Weights]) -> Array:
        def attend(query: Array, key: Array, value: Array, _: Any) -> Array:
            library: Any = jax.nn if network.ops is stock else jaxops
            return library.dot_product_attention(query, key, value, is_causal=True)

        for w in layers:
            x = network.layer(w, x, jnp.arange(x.shape[1])[None], attend)
        return x.sum()

    jax.clear_caches()
    x, start = jnp.zeros((1, 512, len(layer["out.weight"]))), time.perf_counter()
    jax.jit(jax.grad(model, 1) if with_gradient else model).lower(x, [layer] * _LAYERS).compile()
    return time.perf_counter() - start


def compiling(model: checkpoints.Model) -> Iterator[str]:
    """Yields a line for each pass."""
    layer = {name: x.astype(jnp.float32) for name, x in model.layers[0].items()}
    for label, with_gradient in {"forward": False, "with gradients": True}.items():
        ours, theirs = (
            min(
                _seconds_to_compile(model.network._replace(ops=ops), layer, with_gradient)
                for _ in "12"
            )
            for ops in _LIBRARIES.values()
        )
        yield f"- Compiling {_LAYERS} layers, {label}: {ours:.1f} s; stock JAX {theirs:.1f} s."


def report(rounds: int) -> Iterator[str]:
    """Yields a table of a step's time and memory on one long document."""
    model = checkpoints.load(_MODEL)
    document = np.random.default_rng(0).integers(
        len(model.weights["tokens.weight"]), size=_LENGTH + 1
    )
    batch = training.pack([document.tolist()], _LENGTH)
    runs = {
        name: Run(model, model.network._replace(ops=ops), _RATE, batch)
        for name, ops in _LIBRARIES.items()
    }
    losses = {name: run.step(batch) for name, run in runs.items()}

    def timed(run: Run) -> Callable[[], float]:
        return lambda: (run.step(batch), run.seconds[-1])[1]

    turns = {name: timed(run) for name, run in runs.items()}
    with torch_process("transformers") as torch:
        if torch is not None:
            request = "benchmarks.generation_torch:training_step", [document[None]]
            (losses["transformers"],) = torch.ask(
                "load", *request, {"model": _MODEL, "rate": _RATE}
            )
            turns["transformers"] = lambda: torch.ask("time", 0)
        times = [[turn() for turn in turns.values()] for _ in range(min(rounds, _MOST_ROUNDS))]

    long = training.Batch(*[jax.ShapeDtypeStruct((4, 2048), jnp.int32)] * 4)
    yield f"| SmolLM2-135M | seconds, {_LENGTH} tokens | first loss | MiB, 4 x 2048 tokens |"
    yield "| --- | --: | --: | --: |"
    medians = {name: statistics.median(t[i] for t in times) for i, name in enumerate(turns)}
    for name, seconds in medians.items():
        memory = ""
        if name in runs:
            network, optimizer = (
                model.network._replace(ops=_LIBRARIES[name]),
                training.make_optimizer(_RATE),
            )
            program: Any = training.step.lower(network, optimizer, runs[name].state, long).compile()
            memory = f"{program.memory_analysis().temp_size_in_bytes / 2**20:.0f}"
        yield f"| {name} | {seconds:.2f} | {losses[name]:.4f} | {memory} |"
    ratio = medians["stock JAX"] / medians["jaxops"]
    yield ""
    yield (
        f"- A step: {ratio:.2f}x stock JAX; the floor is {_FLOOR}x"
        + ", missed" * (ratio < _FLOOR)
        + "."
    )
    yield from compiling(model)
