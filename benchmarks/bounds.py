"""The rows that a peer wins, beside the part of each that XLA cannot do without.

"XLA's part" is a share of our time. Where it is above the peer's, no rearranging can win.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from benchmarks import attention, reductions, sequences
from benchmarks.harness import Case


def _one_fusion(*arrays: Array) -> Array:
    """Is attention on arrays that need no copy, since it reads them as if heads came first."""
    batch, _, heads, size = arrays[1].shape
    query, key, value = (x.reshape(batch * heads, -1, size) for x in arrays)
    logits = jnp.einsum("nth,nsh->nts", query, key)
    weights = jnp.exp(logits - logits.max(-1, keepdims=True))
    return weights @ value / weights.sum(-1, keepdims=True)


def _half_the_pairs(query: Array, key: Array, value: Array) -> Array:
    """Does causal attention's useful work, with no mask and no tiles."""
    half = key.shape[1] // 2
    return _one_fusion(query, key[:, :half], value[:, :half])


def _products(x: Array, weight_x: Array, weight_h: Array, _: Array) -> Array:
    """Is a recurrent layer with no gates: one product for all inputs, and one for each step."""

    def step(h: Array, projected: Array) -> tuple[Array, None]:
        return lax.optimization_barrier(projected + h @ weight_h)[:, : len(weight_h)] / 4, None

    return lax.scan(step, x[:, 0], x.swapaxes(0, 1) @ weight_x)[0]


_PARTS: dict[str, tuple[str, Callable[..., Any]]] = {
    "[8, 128, 12, 64]": ("its one fusion", _one_fusion),
    "[1, 1024, 12, 64]": ("its one fusion", _one_fusion),
    "[1, 1024, 12, 64] causal": ("half the pairs", _half_the_pairs),
    "[1, 4096, 8, 64] causal": ("half the pairs", _half_the_pairs),
    "[2, 1111, 6, 80] on 2 key heads, causal": ("half the pairs", _half_the_pairs),
    "softmax [64, 50257] axis 1": ("exp(x)", jnp.exp),
    "layer_norm [8192, 1024]": ("x + 1", lambda x, *_: x + 1),
    "LSTM, batch 1, 256 steps, 256 units": ("its products", _products),
    "LSTM, batch 32, 256 steps, 256 units": ("its products", _products),
}


def cases() -> Iterator[Case]:
    """Yields the rows."""
    for case in (*attention.cases(), *reductions.cases(), *sequences.cases()):
        if case.name in _PARTS:
            label, part = _PARTS[case.name]
            alone: Any = {"peers": {}, "floor": None, "numpy": None, "flops": None}
            name = f"{case.name}; {label}"
            yield dataclasses.replace(case, name=name, yardsticks={"XLA's part": part}, **alone)
