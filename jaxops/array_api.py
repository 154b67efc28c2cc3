"""A namespace for the Python Array API standard: jaxops's reductions, and the rest of `jax.numpy`.

`x.__array_namespace__()` still gives `jax.numpy`, so pass this module to code that should use it.

Example:
    >>> import jaxops.array_api as xp
    >>> int(xp.argmax(xp.asarray([1.0, 7.0, 4.0])))
    1
"""

import types
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.ops.reductions.arguments import total_dtype as _total_dtype
from jaxops.ops.reductions.extremes import argmax, argmin, max, min
from jaxops.ops.reductions.statistics import mean, prod, std, sum, var, vector_norm

__array_api_version__ = jnp.__array_api_version__

linalg = types.ModuleType(f"{__name__}.linalg", "`jax.numpy.linalg` with jaxops's `vector_norm`.")
vars(linalg).update({k: v for k, v in vars(jnp.linalg).items() if not k.startswith("_")})
vars(linalg).update(vector_norm=vector_norm)


def cumulative_prod(
    x: ArrayLike,
    /,
    *,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    include_initial: bool = False,
) -> Array:
    """Is `jax.numpy.cumulative_prod`, but widens integers as the standard asks and `prod` does."""
    dtype = _total_dtype(jnp.result_type(x)) if dtype is None else dtype
    return jnp.cumulative_prod(x, axis=axis, dtype=dtype, include_initial=include_initial)


def searchsorted(
    x1: ArrayLike,
    x2: ArrayLike,
    /,
    *,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike | None = None,
) -> Array:
    """Is `jax.numpy.searchsorted`, but returns the default integer type, as the standard asks."""
    positions = jnp.searchsorted(x1, x2, side=side, sorter=sorter)
    return positions.astype(jax.dtypes.canonicalize_dtype(int))


def __getattr__(name: str) -> Any:
    if (name.startswith("_") and name != "__array_namespace_info__") or not hasattr(jnp, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jnp, name)


def __dir__() -> list[str]:
    return __all__


__all__ = ["argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"]
__all__ += [name for name in dir(jnp) if not name.startswith("_") and name not in __all__]
