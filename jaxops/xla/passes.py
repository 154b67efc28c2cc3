"""Controls how often XLA reads a large array."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import jax
from jax import Array, lax

T = TypeVar("T")


def separate_copies(tree: T, on_cpu: bool) -> Iterator[T]:
    """Yields `tree` again and again, on a CPU in a way that XLA cannot see is the same.

    XLA writes out a large intermediate that two passes share, which on a CPU costs several times
    more than computing it twice. Passes that start from separate copies share nothing, and the
    copies themselves move no data.
    """
    while True:
        tree = lax.optimization_barrier(tree) if on_cpu else tree
        yield tree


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
