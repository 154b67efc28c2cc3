"""MiniLM's embeddings of texts, padded and packed, beside ONNX Runtime and transformers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks import encoder_model, onnx_runtime
from benchmarks.harness import Case

_MODEL, _EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
_HEADS, _MULTIPLE = 12, 64
_padded = jax.jit(encoder_model.padded, static_argnums=1)
_packed = jax.jit(encoder_model.packed, static_argnums=(1, 2))


def _onnx(tokens: Any, lengths: Any, *_: Any) -> Callable[[], Any]:
    session = onnx_runtime.session_of(hf_hub_download(_EXPORTED, "onnx/model.onnx"))
    mask = np.arange(tokens.shape[1]) < lengths[:, None]
    fed = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(tokens)}
    fed = {name: x.astype(np.int64) for name, x in fed.items()}
    shares = (mask / lengths[:, None]).astype(np.float32)[:, None]
    return lambda: (shares @ session.run(None, fed)[0])[:, 0]


def _case(texts: int, shortest: int, longest: int, packs: bool) -> Case:
    """The peers always get the padded batch, since they take no other."""
    lengths = np.linspace(shortest, longest, texts).astype(np.int32)
    weights = _weights()

    def inputs(rng: np.random.Generator) -> list[Any]:
        tokens = rng.integers(1000, 30000, (texts, longest), np.int32)
        segments, positions = np.nonzero(np.arange(longest) < lengths[:, None])
        padding = 0, -len(segments) % _MULTIPLE
        row = [np.pad(x, padding) for x in (tokens[segments, positions], positions)]
        return [tokens, lengths, *row, np.pad(segments, padding, constant_values=texts)]

    def ours(*arrays: Any) -> Any:
        if packs:
            return _packed(weights, _HEADS, texts, *arrays[2:])
        return _padded(weights, _HEADS, *arrays[:2])

    return Case(
        f"{texts} texts of {shortest} to {longest} tokens, {'packed' if packs else 'padded'}",
        inputs,
        ours,
        {},
        floor=1,
        torch=("benchmarks.encoder_torch:embeddings", {"model": _MODEL}),
        onnx=_onnx,
        jit=False,
        against=["ONNX Runtime", "PyTorch"],
    )


@functools.cache
def _weights() -> encoder_model.Weights:
    tensors = load_file(hf_hub_download(_MODEL, "model.safetensors"))
    return jax.device_put(encoder_model.arrange(tensors))


def cases() -> Iterator[Case]:
    """Yields the rows."""
    for sizes in ((32, 8, 64), (8, 32, 256)):
        for packs in (False, True):
            yield _case(*sizes, packs)
