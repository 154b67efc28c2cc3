"""transformers' side of the benchmarks of language models. It must not import JAX."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")


def greedy(prompt: Any, *, model: str, dtype: str, tokens: int) -> Callable[[], Any]:
    """Steps the model with its KV cache, which spares it the overhead of `generate`."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))

    def call() -> Any:
        new, cache, chosen = prompt, None, []
        for _ in range(tokens):
            result = network(new, past_key_values=cache, use_cache=True, logits_to_keep=1)
            new, cache = result.logits.argmax(-1), result.past_key_values
            chosen.append(new)
        return torch.cat(chosen, 1)[0]

    return torch.inference_mode()(call)


def training_step(document: Any, *, model: str, rate: float) -> Callable[[], Any]:
    """Does what `examples/lm/training.py` does: checkpointed layers, clipping and Adam."""
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    network.gradient_checkpointing_enable()
    optimizer = torch.optim.Adam(network.parameters(), rate, fused=True)

    def call() -> Any:
        logits = network(document[:, :-1], use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits[0], document[0, 1:])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        return loss

    return call
