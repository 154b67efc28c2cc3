"""Reductions, softmax and layer norm, beside jax.numpy, NumPy, PyTorch and ONNX Runtime.

The column "one read" is `x.sum()`, which runs at the speed of memory: 0.80x there means that the
op takes 1.25 times as long as reading its input.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import onnx_runtime
from benchmarks.harness import OURS, Case, measure

_SQUARE = (4096, 4096)
_AXES = (0, 1, None)
# Each takes `jax.numpy` or NumPy, the array and the axis. Other ops have one name everywhere.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "max_with_index": lambda xp, x, axis: (x.max(axis), x.argmax(axis)),
    "vector_norm": lambda xp, x, axis: xp.linalg.vector_norm(x, axis=axis),
    "amax": lambda xp, x, axis: xp.abs(x).max(axis),
    "norm1": lambda xp, x, axis: xp.abs(x).sum(axis),
}
_ONE_READ = {"one read": lambda x, *_: x.sum()}


def _reduction(op: str, shape: tuple[int, ...], axis: int | None, floor: float | None) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        x = rng.standard_normal(shape, np.float32)
        if op == "prod":
            return [np.sign(x)]  # Any other product of so many numbers leaves the range.
        return [x + 1 if op in ("sum", "mean") else x]  # Keeps the result clear of its rounding.

    def formula(xp: Any, x: Any) -> Any:
        return _FORMULAS[op](xp, x, axis) if op in _FORMULAS else getattr(xp, op)(x, axis=axis)

    if op in ("amax", "norm1"):
        ours = functools.partial(jaxops.reduce_tensor, op=op, axis=axis)
    else:
        ours = functools.partial(getattr(jaxops, op), axis=axis)
    in_numpy = op not in ("softmax", "log_softmax", "logsumexp")
    return Case(
        name=f"{op} {list(shape)} {'all axes' if axis is None else f'axis {axis}'}",
        inputs=inputs,
        ours=ours,
        peers={"jax.numpy": functools.partial(formula, jnp if in_numpy else jax.nn)},
        floor=floor,
        numpy=functools.partial(formula, np) if in_numpy else None,
        torch=("benchmarks.reductions_torch:reduction", {"op": op, "axis": axis}),
        onnx=onnx_runtime.softmax if op == "softmax" else None,
        yardsticks=_ONE_READ,
        # PyTorch's norms of a whole array add up in one float32 lane, and drift.
        tolerance=5e-2 if op in ("vector_norm", "norm1") and axis is None else 1e-4,
    )


def _plain_layer_norm(x: Any, scale: Any, bias: Any) -> Any:
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return (x - mean) / (variance + 1e-5) ** 0.5 * scale + bias


def _plain_rms_norm(x: Any, scale: Any) -> Any:
    return x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5 * scale


def _rms_norm(shape: tuple[int, int], floor: float | None) -> Case:
    return Case(
        name=f"rms_norm {list(shape)}",
        inputs=lambda rng: [rng.standard_normal(s, np.float32) for s in (shape, shape[1:])],
        ours=jaxops.rms_norm,
        peers={"jax.numpy": _plain_rms_norm},
        floor=floor,
        yardsticks=_ONE_READ,
    )


def _layer_norm(shape: tuple[int, int], backward: bool, floor: float | None) -> Case:
    def passes(layer: Callable[..., Any]) -> Callable[..., Any]:
        def both(*arrays: Any) -> Any:
            y, pull = jax.vjp(layer, *arrays[:3])
            return y, *pull(arrays[3])

        return both if backward else layer

    shapes = [shape, shape[1:], shape[1:], *[shape] * backward]
    return Case(
        name=f"layer_norm {list(shape)}" + " with gradient" * backward,
        inputs=lambda rng: [rng.standard_normal(s, np.float32) for s in shapes],
        ours=passes(jaxops.layer_norm),
        peers={"jax.numpy": passes(_plain_layer_norm)},
        floor=floor,
        numpy=None if backward else _plain_layer_norm,
        torch=("benchmarks.reductions_torch:layer_norm", {}),
        onnx=None if backward else onnx_runtime.layer_norm,
        yardsticks=_ONE_READ,
    )


def _against(case: Case, *rivals: str) -> Case:
    return dataclasses.replace(case, against=rivals)


def cases() -> Iterator[Case]:
    """Yields the cases that have a floor, then short rows, then every other op on each axis."""
    native = "ONNX Runtime", "PyTorch"
    yield _against(_reduction("softmax", (64, 50257), 1, 1.05), "ONNX Runtime")
    yield _against(_layer_norm((1024, 1024), backward=False, floor=1.1), *native)
    yield _against(_layer_norm((16384, 64), backward=False, floor=1.5), *native)
    yield _against(_layer_norm((8192, 1024), backward=True, floor=1.2), "PyTorch")
    yield _against(_reduction("argmax", (64, 50257), 1, 1.3), "NumPy")
    for axis in _AXES:
        yield _against(_reduction("max_with_index", _SQUARE, axis, 0.8), "one read")
    yield _reduction("argmin", (7, 3001, 613), 1, 5)
    yield from (_reduction("sum", _SQUARE, axis, 0.9) for axis in _AXES)
    yield from (_reduction("vector_norm", _SQUARE, axis, 0.8) for axis in _AXES)
    for shape in ((16384, 32), (16384, 50)):
        yield from (_layer_norm(shape, backward, floor=1) for backward in (False, True))
        yield _rms_norm(shape, 1)
        for op in ("softmax", "log_softmax", "logsumexp", "argmax", "var", "vector_norm"):
            yield _reduction(op, shape, 1, 1)
    yield _layer_norm((8192, 1024), backward=False, floor=None)
    yield _rms_norm((1024, 1024), None)
    for op in ("mean", "prod", "max", "amax", "norm1", "var", "std", "logsumexp"):
        yield from (_reduction(op, _SQUARE, axis, None) for axis in _AXES)


def notes() -> Iterator[str]:
    """Shows how time grows with size, between two sizes that are both too large for a cache."""
    for op, axis in [("max_with_index", 0), ("max_with_index", 1), ("vector_norm", None)]:
        times = []
        for rows in (4096, 40960):
            case = _reduction(op, (rows, 4096), axis, None)
            times.append(measure(dataclasses.replace(case, peers={}, numpy=None), rounds=3))
        ours, read = (times[1][name] / times[0][name] for name in (OURS, "one read"))
        yield f"- {case.name}: {ours:.1f} times the time of a tenth the size (one read: {read:.1f})"
