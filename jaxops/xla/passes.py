"""Controls how often XLA reads a large array."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def floored(step: Any, x: Array, axes: tuple[int, ...], floor: Any, on_cpu: bool) -> Array:
    """Reduces with `lax.max` or `lax.add`, with keepdims. The result is at least `floor`.

    Passing the floor as the initial value avoids splitting a CPU fusion. But XLA drops that value
    when it reduces one element, and it reduces a concatenation piece by piece, so `x` must not be a
    concatenation.
    """
    if on_cpu and math.prod(x.shape[a] for a in axes) > 1:
        return jnp.expand_dims(lax.reduce(x, floor, step, axes), axes)
    identity = x.dtype.type(-math.inf if step is lax.max else 0)
    return jnp.expand_dims(jnp.maximum(lax.reduce(x, identity, step, axes), floor), axes)


def redo_unless(valid: Array, result: T, careful: Callable[[], T]) -> T:
    """Returns `result` if all of `valid` is true, and otherwise runs `careful`."""
    return lax.cond(largest_in_batch(~valid), careful, lambda: result)


@jax.custom_batching.custom_vmap
def largest_in_batch(x: Array) -> Array:
    """Returns the maximum of flags or counts, over any `vmap` too.

    With one answer for the whole batch a `cond` stays a branch, and a loop keeps one length.
    Otherwise both sides would run, and each step would select among whole arrays.
    """
    return x.max(initial=x.dtype.type(0))


@largest_in_batch.def_vmap
def _(size: int, batched: Any, x: Array) -> tuple[Array, bool]:
    return largest_in_batch(x), False
