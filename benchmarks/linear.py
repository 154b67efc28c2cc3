"""`linear` on many weights, so that each is read from memory, as in a model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.harness import Case

_COUNT, _SHAPE = 48, (1536, 576)


def _each(layer: Callable[..., Any], x: Any, *weights: Any) -> list[Any]:
    return [layer(x, weight) for weight in weights]


def _case(rows: int, dtype: Any, floor: float | None) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        weights = [rng.standard_normal(_SHAPE, np.float32).astype(dtype) for _ in range(_COUNT)]
        return [rng.standard_normal((rows, _SHAPE[1]), np.float32), *weights]

    return Case(
        f"{rows} row{'s' * (rows > 1)}, {_COUNT} {jnp.dtype(dtype).name} weights of {list(_SHAPE)}",
        inputs,
        functools.partial(_each, jaxops.linear),
        {"x @ w.T": functools.partial(_each, lambda x, weight: x @ weight.T)},
        floor,
        yardsticks={"one read": functools.partial(_each, lambda _, w: w.sum(dtype=jnp.float32))},
    )


def cases() -> Iterator[Case]:
    """Yields the rows. `x` is float32 in all."""
    yield _case(1, jnp.float32, 2.2)
    yield _case(1, jnp.bfloat16, 2.2)
    yield _case(8, jnp.float32, 1.1)
    yield _case(8, jnp.bfloat16, None)
    yield _case(256, jnp.float32, 0.9)
