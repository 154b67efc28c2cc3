"""llama.cpp's side of the benchmark of generation. It may run under another Python, without JAX.

It reads a request as JSON from standard input, and prints its measurements.
"""

import importlib
import json
import os
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.torch_worker import peak_mib

llama: Any = importlib.import_module("llama_cpp")


class _Session:
    def __init__(self, file: str, length: int) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(file.encode(), llama.llama_model_default_params())
        options = llama.llama_context_default_params()
        options.n_ctx = options.n_batch = length
        options.n_threads = options.n_threads_batch = os.cpu_count()
        self._context = llama.llama_init_from_model(model, options)
        self._words = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(length, 0, 1)

    def feed(self, tokens: Sequence[int], position: int = 0, every: bool = False) -> Any:
        """Returns the logits of the last token, or of `every` one."""
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(self._context), False)
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, token in enumerate(tokens):
            batch.token[i], batch.pos[i], batch.n_seq_id[i] = token, position + i, 1
            batch.seq_id[i][0], batch.logits[i] = 0, every or i == len(tokens) - 1
        if llama.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp could not decode")
        shape = len(tokens) if every else 1, self._words
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), shape)


def main() -> None:
    """Does what `generation._measure` does."""
    request = json.load(sys.stdin)
    prompt, text = request["prompt"], request["text"]
    session = _Session(request["file"], len(text))
    for _ in range(2):  # The first run brings the file into memory.
        tokens = [int(session.feed(prompt).argmax())]
        start = time.perf_counter()
        for position in range(len(prompt), len(prompt) + request["steps"]):
            tokens.append(int(session.feed(tokens[-1:], position).argmax()))
        decoding = request["steps"] / (time.perf_counter() - start)
    found = {"decoding": decoding, "peak": peak_mib(), "tokens": tokens}
    start = time.perf_counter()
    session.feed(text[: request["long"]])
    found["prompt"] = request["long"] / (time.perf_counter() - start)
    if request["scores"]:
        logits = session.feed(text[:-1], every=True)
        losses = [np.logaddexp.reduce(z) - z[t] for z, t in zip(logits, text[1:], strict=True)]
        found["perplexity"] = float(np.exp(np.mean(losses)))
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
