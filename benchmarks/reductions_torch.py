"""PyTorch's side of the benchmarks of reductions and norm layers. It must not import JAX."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")


def reduction(x: Any, *, op: str, axis: int | None) -> Callable[[], Any]:
    """Runs PyTorch's equivalent of the jaxops function `op`."""
    data, dim = (x.reshape(-1), 0) if axis is None else (x, axis)
    return {
        "sum": lambda: data.sum(dim),
        "prod": lambda: data.prod(dim),
        "mean": lambda: data.mean(dim),
        "max": lambda: data.amax(dim),
        "argmax": lambda: data.argmax(dim),
        "argmin": lambda: data.argmin(dim),
        "max_with_index": lambda: tuple(data.max(dim)),
        "var": lambda: data.var(dim, correction=0),
        "std": lambda: data.std(dim, correction=0),
        "vector_norm": lambda: torch.linalg.vector_norm(data, dim=dim),
        "amax": lambda: torch.linalg.vector_norm(data, float("inf"), dim=dim),
        "norm1": lambda: torch.linalg.vector_norm(data, 1, dim=dim),
        "logsumexp": lambda: data.logsumexp(dim),
        "log_softmax": lambda: data.log_softmax(dim),
        "softmax": lambda: data.softmax(dim),
    }[op]


def layer_norm(x: Any, scale: Any, bias: Any, dy: Any = None) -> Callable[[], Any]:
    """Runs a layer norm. With `dy` it runs both passes, and adds the gradients."""

    def forward() -> Any:
        return torch.nn.functional.layer_norm(x, scale.shape, scale, bias)

    if dy is None:
        return forward
    inputs = [a.requires_grad_() for a in (x, scale, bias)]
    return lambda: (y := forward(), *torch.autograd.grad(y, inputs, dy))
