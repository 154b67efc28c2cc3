"""PyTorch's `scaled_dot_product_attention` on the benchmark's `[B, T, N, H]` arrays."""

import importlib
from collections.abc import Callable
from typing import Any


def attention(
    query: Any,
    key: Any,
    value: Any,
    extra: Any = None,
    *,
    causal: bool = False,
    window: int | None = None,
    gradient: bool = False,
    bfloat16: bool = False,
) -> Callable[[], Any]:
    """Returns the call. `extra` is the cotangent with `gradient`, else the keys' lengths."""
    torch = importlib.import_module("torch")
    inputs = [
        (x.bfloat16() if bfloat16 else x).requires_grad_(gradient) for x in (query, key, value)
    ]
    position, mask = torch.arange(key.shape[1]), None
    if window is not None:
        return _windowed(torch, query, key, value, window)
    if extra is not None and not gradient:
        mask = (position < extra[:, None])[:, None, None]

    def call() -> Any:
        q, k, v = (x.transpose(1, 2) for x in inputs)
        if q.shape[2] == 1:
            # Its fastest way to decode: each group's heads as the queries of one head.
            q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, enable_gqa=q.shape[1] != k.shape[1]
        )
        out = out.reshape(query.shape) if query.shape[1] == 1 else out.transpose(1, 2)
        return (out, *torch.autograd.grad(out, inputs, extra)) if gradient else out

    return call


def _windowed(torch: Any, query: Any, key: Any, value: Any, window: int) -> Callable[[], Any]:
    """It has no window on a CPU. Its best form is a call for each block, on the keys in reach."""
    block, attend = window // 2, torch.nn.functional.scaled_dot_product_attention
    behind = torch.arange(window, window + block)[:, None] - torch.arange(window + block)
    bias = torch.where((behind >= 0) & (behind <= window), 0.0, -torch.inf)

    def call() -> Any:
        (q, k, v), parts = (x.transpose(1, 2) for x in (query, key, value)), []
        for first in range(0, query.shape[1], block):
            keys = slice(max(first - window, 0), first + block)
            own = bias[:, max(window - first, 0) :]
            parts.append(attend(q[:, :, first : first + block], k[:, :, keys], v[:, :, keys], own))
        return torch.cat([part.transpose(1, 2) for part in parts], 1)

    return call
