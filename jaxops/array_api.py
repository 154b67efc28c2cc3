"""A Python Array API namespace that is also a drop-in replacement for `jax.numpy`.

Its reductions, sorts and cumulative sums come from jaxops, and accept `jax.numpy`'s arguments. A
call with an argument that only `jax.numpy` has, such as `initial`, falls back to `jax.numpy`. All
other names come from `jax.numpy`. `x.__array_namespace__()` still returns `jax.numpy`, so pass this
module explicitly to code that should use it.

Example:
    >>> import jaxops.array_api as xp
    >>> int(xp.argmax(xp.asarray([1.0, 7.0, 4.0]), 0))
    1
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.ops import cumulative_sum as _scans
from jaxops.ops import order as _order
from jaxops.ops.reductions import boolean as _boolean
from jaxops.ops.reductions import extremes as _extremes
from jaxops.ops.reductions import statistics as _statistics
from jaxops.ops.reductions.arguments import total_dtype as _total_dtype
from jaxops.ops.reductions.statistics import vector_norm

__array_api_version__ = jnp.__array_api_version__


def _standing_in(ours: Callable[..., Array], positional: str) -> Callable[..., Array]:
    """Gives `ours` the arguments that `jax.numpy` takes by position after the array."""
    name, own = ours.__name__, inspect.signature(ours).parameters
    stock = getattr(jnp, name)
    usual = {key: p.default for key, p in inspect.signature(stock).parameters.items()}
    first, *keywords = own.values()
    parameters = [
        first,
        *(
            own[key].replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
            if key in own
            else inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=usual[key])
            for key in positional.split()
        ),
        *(p for p in keywords if p.name not in positional.split()),
        inspect.Parameter("others", inspect.Parameter.VAR_KEYWORD),
    ]
    signature = inspect.Signature(parameters)

    @functools.wraps(ours)
    def function(*args: Any, **kwargs: Any) -> Array:
        if "a" in kwargs:  # `jax.numpy` takes the array by that name too.
            args = (*args, kwargs.pop("a"))
        given = signature.bind(*args, **kwargs).arguments
        given |= given.pop("others", {})
        x = given.pop("x")
        given = {k: v for k, v in given.items() if k not in usual or v is not usual[k]}
        if "ddof" in given and "correction" not in given:
            given["correction"] = given.pop("ddof")
        if name.endswith("sort") and given.get("axis", -1) is None:
            x, given["axis"] = jnp.ravel(x), 0
        if given.keys() <= own.keys():
            return ours(x, **given)
        given.pop("implementation", None)
        return stock(x, **given)

    function.__signature__, function.__module__ = signature, __name__  # type: ignore[attr-defined]
    return function


sum, prod = (
    _standing_in(op, "axis dtype out keepdims initial where promote_integers")
    for op in (_statistics.sum, _statistics.prod)
)
mean = _standing_in(_statistics.mean, "axis dtype out keepdims")
var, std = (
    _standing_in(op, "axis dtype out ddof keepdims") for op in (_statistics.var, _statistics.std)
)
max, min = (
    _standing_in(op, "axis out keepdims initial where") for op in (_extremes.max, _extremes.min)
)
argmax, argmin, any, all = (
    _standing_in(op, "axis out keepdims")
    for op in (_extremes.argmax, _extremes.argmin, _boolean.any, _boolean.all)
)
count_nonzero = _standing_in(_boolean.count_nonzero, "axis keepdims")
sort, argsort = (_standing_in(op, "axis") for op in (_order.sort, _order.argsort))
cumulative_sum = _scans.cumulative_sum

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
    """Returns the cumulative product. Unlike `jax.numpy`, it widens integers per the standard."""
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
    """Finds insertion points. Unlike `jax.numpy`, it returns the default integer dtype."""
    positions = jnp.searchsorted(x1, x2, side=side, sorter=sorter)
    return positions.astype(jax.dtypes.canonicalize_dtype(int))


def __getattr__(name: str) -> Any:
    if (name.startswith("_") and name != "__array_namespace_info__") or not hasattr(jnp, name):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(jnp, name)


def __dir__() -> list[str]:
    return __all__


__all__ = ["argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var"]
__all__ += ["all", "any", "argsort", "count_nonzero", "cumulative_sum", "sort"]
__all__ += [name for name in dir(jnp) if not name.startswith("_") and name not in __all__]
