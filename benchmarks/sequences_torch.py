"""PyTorch's side of the benchmarks of sequences. It must not import JAX."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")


def recurrent(x: Any, *weights: Any, layer: str, gradient: bool) -> Callable[[], Any]:
    """Runs `torch.nn.LSTM` or `GRU`: the hidden states, or their mean square and gradients."""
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
        loss = module(x)[0].square().mean()
        d_x, *d_weights = torch.autograd.grad(loss, inputs)
        return [loss, d_x, *(_reordered(d, back).t() for d in d_weights)]

    return call


def _reordered(rows: Any, order: Any) -> Any:
    return rows.unflatten(0, (len(order), -1))[order].flatten(0, 1)


def _crf(transitions: Any) -> Any:
    """PyTorch has no CRF of its own. This is the package pytorch-crf."""
    module = importlib.import_module("torchcrf").CRF(len(transitions), batch_first=True)
    module.transitions.data = transitions
    for scores in (module.start_transitions, module.end_transitions):
        scores.requires_grad_(False).zero_()
    return module


def viterbi(emissions: Any, transitions: Any) -> Callable[[], Any]:
    module, mask = _crf(transitions), torch.ones(emissions.shape[:2], dtype=torch.bool)
    return torch.inference_mode()(lambda: torch.tensor(module.decode(emissions, mask)))


def likelihood(emissions: Any, transitions: Any) -> Callable[[], Any]:
    module, tags = _crf(transitions), torch.zeros(emissions.shape[:2], dtype=torch.long)

    def call() -> list[Any]:
        loss = module(emissions.requires_grad_(), tags, tags == 0, reduction="none").square().mean()
        return [loss, *torch.autograd.grad(loss, [emissions, module.transitions])]

    return call


def ctc(logits: Any, labels: Any) -> Callable[[], Any]:
    lengths = [torch.full((len(x),), x.shape[1]) for x in (logits, labels)]

    def call() -> list[Any]:
        log_probs = logits.requires_grad_().log_softmax(2).transpose(0, 1)
        loss = torch.nn.functional.ctc_loss(log_probs, labels, *lengths, reduction="sum")
        return [loss, *torch.autograd.grad(loss, logits)]

    return call
