"""PyTorch's side of the benchmarks of sequences. It must not import JAX."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")


def recurrent(x: Any, *weights: Any, layer: str, gradient: bool) -> Callable[[], Any]:
    """Runs `torch.nn.LSTM` or `GRU`: the hidden states, or the gradients of their squares' sum."""
    module = getattr(torch.nn, layer)(x.shape[-1], weights[1].shape[1], batch_first=True)
    module.load_state_dict(dict(zip(module.state_dict(), weights, strict=True)))
    if not gradient:
        return torch.inference_mode()(lambda: module(x)[0])
    inputs = [x.requires_grad_(), *module.parameters()]
    return lambda: torch.autograd.grad(module(x)[0].square().sum(), inputs)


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
