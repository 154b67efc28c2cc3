"""transformers' side of the encoder's benchmark. It must not import JAX."""

import importlib
from collections.abc import Callable
from typing import Any

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")


def embeddings(tokens: Any, lengths: Any, *_: Any, model: str) -> Callable[[], Any]:
    """Gives the mean of each text's last hidden states."""
    network = transformers.AutoModel.from_pretrained(model, add_pooling_layer=False)
    mask = torch.arange(tokens.shape[1]) < lengths[:, None]

    def call() -> Any:
        hidden = network(tokens.long(), attention_mask=mask).last_hidden_state
        return (hidden * mask[..., None]).sum(1) / lengths[:, None]

    return torch.inference_mode()(call)
