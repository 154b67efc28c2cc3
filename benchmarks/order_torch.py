"""PyTorch's side of `benchmarks.order`."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")


def along(x: Any, *, name: str, axis: int) -> Callable[[], Any]:
    return {
        "sort": lambda: x.sort(axis).values,
        "argsort": lambda: x.argsort(dim=axis, stable=True),
        "cumulative_sum": lambda: x.cumsum(axis),
        "any": lambda: x.any(axis),
        "count_nonzero": lambda: x.count_nonzero(axis),
    }[name]


def top_k(x: Any, *, k: int, dtype: str) -> Callable[[], Any]:
    x = x.to(getattr(torch, dtype))
    return lambda: tuple(x.topk(k))


def segments(x: Any, ids: Any, *, op: str, count: int) -> Callable[[], Any]:
    shape, ids = (count, x.shape[1]), ids.long()
    if op == "add":
        return lambda: torch.zeros(shape).index_add_(0, ids, x)
    return lambda: torch.full(shape, -torch.inf).scatter_reduce_(
        0, ids[:, None].expand_as(x), x, "amax"
    )
