"""Writes a Llama checkpoint as GGUF, with no tokenizer, so that llama.cpp runs the same model."""

import importlib
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from examples.lm.files import read_json, weight_files

gguf: Any = importlib.import_module("gguf")
# llama.cpp's names for the keys of config.json.
_SETTINGS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "rope_freq_base": "rope_theta",
    "vocab_size": "vocab_size",
}


def write(folder: Path, kind: str, file: Path) -> None:
    """Stores every matrix as `kind`, such as "F16" or "Q4_0"."""
    config, writer = read_json(folder / "config.json"), gguf.GGUFWriter(file, "llama")
    for name, key in _SETTINGS.items():
        getattr(writer, f"add_{name}")(config[key])
    size = config["hidden_size"] // config["num_attention_heads"]
    writer.add_rope_dimension_count(size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for shard in weight_files(folder):
        for key, x in load_file(folder / shard).items():
            if key.endswith(("q_proj.weight", "k_proj.weight")):  # It rotates neighbouring pairs.
                x = x.reshape(-1, 2, size // 2, x.shape[1]).swapaxes(1, 2).reshape(x.shape)
            stored = gguf.GGMLQuantizationType[kind if x.ndim > 1 else "F32"]
            name = names.get_name(key, try_suffixes=[".weight"])
            writer.add_tensor(name, gguf.quantize(x.astype(np.float32), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
