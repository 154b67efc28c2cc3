"""Reads and checks the parameters of a layer: its weights and sizes."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops.core.arguments import as_floating, static_int
from jaxops.core.foreign import is_foreign, to_jax

P = ParamSpec("P")
R = TypeVar("R")

# Four times the attention weights of a layer of width 16,384. More than this is likely a typo.
_MOST_WEIGHTS = 2**32


def as_parameter(x: Any, name: str, form: str, shape: tuple[int | None, ...]) -> Array:
    """Reads a floating-point array of `shape`, where None is any size. Errors show it as `form`."""
    x = as_floating(x, name)
    if x.ndim != len(shape) or any(n not in (None, m) for n, m in zip(shape, x.shape, strict=True)):
        sizes = f" = {shape}".replace("None", "any") if any(n is not None for n in shape) else ""
        raise ValueError(f"{name} must have shape {form}{sizes}, got {x.shape}")
    return x


def as_optional_parameter(
    x: Any, name: str, form: str, shape: tuple[int | None, ...]
) -> Array | None:
    """Like `as_parameter`, and lets None through."""
    return None if x is None else as_parameter(x, name, form, shape)


def positive_size(size: Any, name: str) -> int:
    """Reads the size of a layer."""
    size = static_int(size, name)
    if size < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return size


def uniform(
    key: Array, shapes: Sequence[tuple[int, ...]], dtype: DTypeLike, **sizes: int | None
) -> list[Array]:
    """Draws arrays uniformly from (-1, 1), all in one call, since each takes long to compile.

    `sizes` are the caller's arguments that set the shapes, for an error to name.
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"dtype must be a floating-point type such as jnp.float32, got {dtype}")
    if (count := sum(map(math.prod, shapes))) > _MOST_WEIGHTS:
        given = ", ".join(f"{name}={size}" for name, size in sizes.items() if size is not None)
        raise ValueError(
            f"{given} make {count:,} weights, and init draws at most {_MOST_WEIGHTS:,}; "
            "check those sizes"
        )
    return cut(jax.random.uniform(key, (count,), dtype, -1, 1), shapes)


def cut(flat: Array, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
    """Cuts a flat array into consecutive arrays of these shapes."""
    edges = itertools.pairwise([0, *itertools.accumulate(map(math.prod, shapes))])
    return [flat[low:high].reshape(shape) for (low, high), shape in zip(edges, shapes, strict=True)]


def copies_foreign(loader: Callable[P, R]) -> Callable[P, R]:
    """Lets a loader of weights take another library's arrays, trainable ones too.

    The weights are copied, so further training in that library does not change them. Outside 64-bit
    mode, float64 weights are kept in NumPy, so that a call on float64 tensors loses no precision.
    """

    def copy(x: Any) -> Any:
        if not is_foreign(x):
            return x
        return jnp.copy(to_jax(x.detach() if hasattr(x, "detach") else x)).block_until_ready()

    def keep_width(x: Array) -> Any:
        return x if x.dtype == jax.dtypes.canonicalize_dtype(x.dtype) else np.asarray(x)

    @functools.wraps(loader)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not any(map(is_foreign, jax.tree.leaves((args, kwargs)))):
            return loader(*args, **kwargs)
        with jax.ensure_compile_time_eval(), jax.enable_x64(True):
            args, kwargs = jax.tree.map(copy, (args, kwargs))
            weights = loader(*args, **kwargs)
        return jax.tree.map(keep_width, weights)

    return wrapper
