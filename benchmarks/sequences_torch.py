"""PyTorch's side of the benchmarks of sequences. It must not import JAX."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")


def recurrent(x: Any, *weights: Any, layer: str, gradient: bool) -> Callable[[], Any]:
    """Runs `torch.nn.LSTM` or `GRU`: the hidden states, or the gradients of their squares' sum."""
    order = [1, 2, 0, 3] if layer == "LSTM" else [1, 0, 2]  # Our gates, in PyTorch's order.
    module = getattr(torch.nn, layer)(x.shape[-1], len(weights[1]), batch_first=True)
    module.bias_hh_l0.requires_grad_(False).zero_()
    parameters = [module.weight_ih_l0, module.weight_hh_l0, module.bias_ih_l0]
    for parameter, ours in zip(parameters, weights, strict=True):
        parameter.data = _reordered(ours.t(), order).contiguous()
    if not gradient:
        return torch.inference_mode()(lambda: module(x)[0])
    inputs, back = [x.requires_grad_(), *parameters], torch.tensor(order).argsort()

    def call() -> list[Any]:
        d_x, *d_weights = torch.autograd.grad(module(x)[0].square().sum(), inputs)
        return [d_x, *(_reordered(d, back).t() for d in d_weights)]

    return call


def _reordered(rows: Any, order: Any) -> Any:
    return rows.unflatten(0, (len(order), -1))[order].flatten(0, 1)


def viterbi(emissions: Any, transitions: Any) -> Callable[[], Any]:
    """PyTorch has no CRF; this is the loop that its users write."""

    def call() -> Any:
        alpha, pointers = emissions[:, 0], []
        for emission in emissions.unbind(1)[1:]:
            best, pointer = (alpha[:, :, None] + transitions).max(1)
            alpha = best + emission
            pointers.append(pointer)
        score, tag = alpha.max(1)
        tags = [tag]
        for pointer in reversed(pointers):
            tags.append(pointer.gather(1, tags[-1][:, None])[:, 0])
        return torch.stack(tags[::-1], 1), score

    return torch.inference_mode()(call)
