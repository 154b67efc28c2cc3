"""Controls how often XLA reads a large array."""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def separate_copies(tree: T, enabled: bool = True) -> Iterator[T]:
    """Yields `tree` again and again, if `enabled` in a way that XLA cannot see is the same.

    XLA writes out a large intermediate that two passes share, which on a CPU costs several times
    more than computing it twice. Passes that start from separate copies share nothing, and the
    copies of a stored array move no data.
    """
    while True:
        tree = lax.optimization_barrier(tree) if enabled else tree
        yield tree


def floored(step: Any, x: Array, axes: tuple[int, ...], floor: Any, on_cpu: bool) -> Array:
    """Reduces with `lax.max` or `lax.add`, keeping the axes. The result is at least `floor`.

    As the initial value, a floor does not split a CPU's fusion. But XLA drops that value where it
    reduces one element, and it reduces a concatenation piece by piece, so `x` must not be one.
    """
    if on_cpu and math.prod(x.shape[a] for a in axes) > 1:
        return jnp.expand_dims(lax.reduce(x, floor, step, axes), axes)
    identity = x.dtype.type(-math.inf if step is lax.max else 0)
    return jnp.expand_dims(jnp.maximum(lax.reduce(x, identity, step, axes), floor), axes)


def redo_unless(valid: Array, result: T, careful: Callable[[], T]) -> T:
    """Returns `result` if all of `valid` is true, and otherwise runs `careful`."""
    return lax.cond(_all(valid), lambda: result, careful)


@jax.custom_batching.custom_vmap
def _all(flags: Array) -> Array:
    return flags.all()


@_all.def_vmap
def _all_in_batch(size: int, batched: Any, flags: Array) -> tuple[Array, bool]:
    # With one answer for the whole batch a `cond` stays a branch. Otherwise both sides would run.
    return _all(flags), False
