"""PyTorch's side of `benchmarks.linear_attention`: the chunked forms in transformers."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")


def _modeling(name: str) -> Any:
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def _output(model: str, q: Any, k: Any, v: Any, g: Any, beta: Any = None) -> Any:
    if model == "delta rule":
        return _modeling("qwen3_next").torch_chunk_gated_delta_rule(q, k, v, g, beta)[0]
    if model == "KDA":
        return _modeling("kimi_linear").chunk_kimi_delta_attention(q, k, v, g, beta)[0]
    # It multiplies the values by the time steps, and the steps by A for the log decay.
    scan, scale = _modeling("mamba2").mamba2_chunk_scan, k.shape[-1] ** -0.5
    return scan(v / -g[..., None], -g, -torch.ones(v.shape[2]), k, q * scale, chunk_size=64)


def chunked(*arrays: Any, model: str, gradient: bool) -> Callable[[], Any]:
    if not gradient:
        return lambda: _output(model, *arrays)
    leaves = [x.requires_grad_() for x in arrays]
    return lambda: torch.autograd.grad(_output(model, *leaves).square().sum(), leaves)
