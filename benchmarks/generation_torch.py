"""transformers' side of the benchmark of generation. It must not import JAX."""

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
