"""Filtering logits, beside the usual sort."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import jaxops
from benchmarks.harness import Case


def _by_sorting(logits: Array, top_p: float) -> Array:
    falling = -jnp.sort(-logits)
    probabilities = jax.nn.softmax(falling)
    needed = jnp.cumsum(probabilities, -1) - probabilities < top_p
    return jnp.where(
        logits >= jnp.where(needed, falling, jnp.inf).min(-1)[:, None], logits, -jnp.inf
    )


def _by_top_k(logits: Array, top_k: int) -> Array:
    return jnp.where(logits >= lax.top_k(logits, top_k)[0][:, -1:], logits, -jnp.inf)


def _case(
    name: str,
    spread: float,
    peer: Any,
    floor: float,
    shape: tuple[int, int] = (16, 49152),
    **options: Any,
) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        return [rng.standard_normal(shape, np.float32) * spread]

    # Rounding may move a cutoff by one token, so the rows compare what was kept by its mass.
    def compared(filtered: Array) -> Array:
        return jax.nn.logsumexp(filtered, -1)

    return Case(
        f"{name}, {list(shape)}",
        inputs,
        functools.partial(jaxops.filter_logits, **options),
        {"the usual formula": functools.partial(peer, **options)},
        floor,
        compared=compared,
    )


def cases() -> Iterator[Case]:
    """Yields the rows. The usual top-p sorts, and the usual top-k is `lax.top_k`."""
    yield _case("top-p that keeps thousands", 2, _by_sorting, 7, top_p=0.9)
    yield _case("top-p that keeps a few", 8, _by_sorting, 7, top_p=0.9)
    yield _case("top-k of 50", 2, _by_top_k, 1, top_k=50)
    yield _case("top-p", 2, _by_sorting, 1, (4096, 64), top_p=0.9)
    yield _case("top-k of 8", 2, _by_top_k, 1, (4096, 64), top_k=8)
