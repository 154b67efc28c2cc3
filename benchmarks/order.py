"""Sorts, scans, counts and segments, beside stock JAX, NumPy and PyTorch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.harness import Case

_STOCK, _SEGMENTS = "stock JAX", 1000


def _normal(shape: tuple[int, ...], dtype: Any = np.float32) -> Callable[..., list[Any]]:
    return lambda rng: [rng.standard_normal(shape, np.float32).astype(dtype)]


def _along(name: str, shape: tuple[int, ...], axis: int, floor: float, *against: str) -> Case:
    ours, stock, numpy = (functools.partial(getattr(m, name), axis=axis) for m in (jaxops, jnp, np))
    if name == "argsort":
        numpy = functools.partial(numpy, stable=True)
    torch = "benchmarks.order_torch:along", {"name": name, "axis": axis}
    label = f"{name} {list(shape)} axis {axis}"
    return Case(label, _normal(shape), ours, {_STOCK: stock}, floor, numpy, torch, against=against)


def _numpy_top_k(k: int, x: Any) -> tuple[Any, Any]:
    at = np.argpartition(x.astype(np.float32, copy=False), -k)[:, -k:]
    at = np.take_along_axis(at, np.argsort(-np.take_along_axis(x, at, 1)), 1)
    return np.take_along_axis(x, at, 1), at


def _top_k(dtype: str, floor: float, k: int = 50, shape: tuple[int, int] = (64, 49152)) -> Case:
    return Case(
        f"top_k, {k} of {dtype} {list(shape)}",
        _normal(shape, jnp.dtype(dtype)),
        functools.partial(jaxops.top_k, k=k),
        {_STOCK: functools.partial(lax.top_k, k=k)},
        floor,
        functools.partial(_numpy_top_k, k),
        ("benchmarks.order_torch:top_k", {"k": k, "dtype": dtype}),
        compared=lambda result: result[0],  # The peers break ties in no fixed way.
    )


def _segments(op: str, stock: Callable[..., Any], ufunc: np.ufunc, identity: float) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        return [*_normal((65536, 128))(rng), rng.integers(_SEGMENTS, size=65536, dtype=np.int32)]

    def numpy(x: Any, ids: Any) -> Any:
        totals = np.full((_SEGMENTS, x.shape[1]), identity, x.dtype)
        ufunc.at(totals, ids, x)
        return totals

    return Case(
        f"segment_reduce, {op} of [65536, 128] into {_SEGMENTS}",
        inputs,
        lambda x, ids: jaxops.segment_reduce(x, ids, op, num_segments=_SEGMENTS),
        {_STOCK: functools.partial(stock, num_segments=_SEGMENTS)},
        0.95,
        numpy,
        ("benchmarks.order_torch:segments", {"op": op, "count": _SEGMENTS}),
    )


def cases() -> Iterator[Case]:
    """Yields the rows."""
    yield _top_k("float32", 1.4)
    yield _top_k("bfloat16", 6)
    yield _top_k("float32", 1, 8, (4096, 64))
    yield _along("sort", (256, 2048), 1, 1, "NumPy")
    yield _along("argsort", (256, 2048), 1, 1)
    yield _along("cumulative_sum", (2048, 2048), 0, 5)
    yield _along("cumulative_sum", (2048, 2048), 1, 1, "PyTorch")
    for name in ("sort", "argsort", "cumulative_sum"):
        yield _along(name, (4096, 48), 1, 1)
    yield _along("any", (4096, 4096), 1, 1.3)
    yield _along("count_nonzero", (4096, 4096), 1, 3)
    yield _segments("add", jax.ops.segment_sum, np.add, 0)
    yield _segments("max", jax.ops.segment_max, np.maximum, -np.inf)
