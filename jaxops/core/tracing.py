"""Compiles an op's body, and keeps JAX's trace-time settings steady for it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax

from jaxops.core.explain import is_explaining
from jaxops.core.preference import check_implementation

P = ParamSpec("P")
R = TypeVar("R")


def with_current_settings(function: Callable[P, R]) -> Callable[P, R]:
    """Makes `function` run under the precision and 64-bit settings that hold now.

    Derivative rules and lowerings are traced later, when the user's `with` block may have ended.
    The user's checks on implicit promotion are for their own code, and are lifted.
    """
    config: Any = jax.config
    precision, x64 = config.jax_default_matmul_precision, config.jax_enable_x64

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        with (
            jax.default_matmul_precision(precision),
            jax.enable_x64(x64),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            return function(*args, **kwargs)

    return wrapper


def compiled(function: Callable[P, R], inline: Any = False) -> Callable[P, R]:
    """Jits an op's body. Positional arguments are traced; keyword-only ones are static.

    An op validates its arguments, which needs their concrete values, and then makes one call to
    such a body. An eager call thus compiles once for each shape and set of static options.
    """
    parameters = inspect.signature(function).parameters.values()
    static = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]

    @functools.wraps(function)
    def body(*args: Any, **kwargs: Any) -> R:
        return with_current_settings(function)(*args, **kwargs)

    jitted = jax.jit(body, static_argnames=static, inline=inline)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        check_implementation(kwargs.get("implementation"))  # Before `jit` tries to hash it.
        # The cache would hide a second call with the same shapes from `explain`.
        return (body if is_explaining() else jitted)(*args, **kwargs)

    return wrapper


def compiled_inline(function: Callable[P, R]) -> Callable[P, R]:
    """Jits an op's body inline. A separate call would hide its operand's `Origin`."""
    # Where jax has `Inline`, plain True waits until lowering, which is too late.
    return compiled(function, jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True)


def outlined(function: Callable[P, R]) -> Callable[P, R]:
    """Lets XLA:CPU optimize long code once for all layers. It then fuses with nothing outside."""

    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        # Closed over, an argument that is not read is not passed, and so need not be computed.
        return jax.jit(lambda: function(*args, **kwargs), inline=jax.Inline.XLA_LATE)()

    return wrapper if hasattr(jax, "Inline") else function
