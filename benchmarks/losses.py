"""Cross-entropy, of given logits and of a linear layer's, beside optax."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import jaxops
from benchmarks.harness import Case

_TOKENS, _WIDTH, _CLASSES = 512, 576, 49152


def _inputs(rng: np.random.Generator, ignored: float = 0) -> list[Any]:
    x, weight = (rng.standard_normal((n, _WIDTH), np.float32) for n in (_TOKENS, _CLASSES))
    labels = np.where(rng.random(_TOKENS) < ignored, -100, rng.integers(_CLASSES, size=_TOKENS))
    return [x, weight / np.float32(_WIDTH**0.5), labels.astype(np.int32)]


def _logits(tokens: int, classes: int, rng: np.random.Generator) -> list[Any]:
    logits = rng.standard_normal((tokens, classes), np.float32)
    return [logits, rng.integers(classes, size=tokens, dtype=np.int32)]


def _on_whole_logits(x: Array, weight: Array, labels: Array) -> Array:
    losses = optax.softmax_cross_entropy_with_integer_labels(x @ weight.T, labels.clip(0))
    return jnp.where(labels >= 0, losses, 0)


def _with_gradients(loss: Callable[..., Any], *numbers: int) -> Callable[..., Any]:
    return jax.value_and_grad(lambda *arrays: loss(*arrays).mean(), numbers)


def cases() -> Iterator[Case]:
    """Yields the rows."""
    name, losses = (
        f"{_TOKENS} x {_WIDTH} x {_CLASSES}",
        (jaxops.linear_cross_entropy, _on_whole_logits),
    )
    yield Case(f"linear_cross_entropy, {name}", _inputs, losses[0], {"optax": losses[1]}, 1.1)
    ours, theirs = (_with_gradients(loss, 0, 1) for loss in losses)
    yield Case("the same with its gradients", _inputs, ours, {"optax": theirs}, 1)
    sparse = functools.partial(_inputs, ignored=0.8)
    yield Case("the same, with 80% of the tokens ignored", sparse, ours, {"optax": theirs})
    plain = (jaxops.cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    ours, theirs = (_with_gradients(loss, 0) for loss in plain)
    for shape in ((_TOKENS, _CLASSES), (16384, 40)):
        name, logits = f"cross_entropy, {list(shape)}", functools.partial(_logits, *shape)
        yield Case(name, logits, plain[0], {"optax": plain[1]}, 1)
        yield Case(f"{name} with its gradient", logits, ours, {"optax": theirs}, 1)


def notes() -> Iterator[str]:
    """Yields the temporaries of a long batch."""
    x, weight = (jax.ShapeDtypeStruct((n, _WIDTH), jnp.float32) for n in (8192, _CLASSES))
    used = []
    for loss in (jaxops.linear_cross_entropy, _on_whole_logits):
        program = jax.jit(_with_gradients(loss, 0, 1)).lower(x, weight, np.zeros(8192, np.int32))
        memory: Any = program.compile().memory_analysis()
        used.append(f"{memory.temp_size_in_bytes / 2**20:.0f} MiB")
    yield f"At 8192 tokens the gradients have {used[0]} of temporaries, and with optax {used[1]}."
