"""The user's first choice among the back ends."""

import contextlib
import os
from collections.abc import Iterator

import jax

from jaxops.core.backends import BACKENDS, Implementation

_ENVIRONMENT_CHOICE = os.environ.get("JAXOPS_IMPLEMENTATION") or None
# A user context is part of `jit`'s cache key; a ContextVar would go stale there.
_preferred = jax.make_user_context(None)


def check_implementation(name: object, argument: str = "implementation") -> None:
    """Raises unless `name` is None or names an implementation."""
    if name is not None and not (isinstance(name, str) and name in BACKENDS):
        raise ValueError(
            f"{argument} must be one of {', '.join(map(repr, BACKENDS))}, got {name!r}; "
            "leave it unset for the fastest that can take the call"
        )


def preferred_implementation() -> Implementation | None:
    """Returns the first choice for calls that name no implementation, if there is one."""
    check_implementation(_ENVIRONMENT_CHOICE, "JAXOPS_IMPLEMENTATION")
    return _preferred.value or _ENVIRONMENT_CHOICE  # type: ignore[return-value]


@contextlib.contextmanager
def use_implementation(name: Implementation | None) -> Iterator[None]:
    """Makes `name` the first choice of every call whose `implementation` is None.

    A call that `name` cannot take goes to the next implementation that can. The environment
    variable `JAXOPS_IMPLEMENTATION`, read at import, does the same for a whole process.

    Args:
        name: a value of the ops' `implementation`. None undoes an enclosing `use_implementation`.

    Example:
        >>> x = jnp.ones((4, 2, 8))
        >>> with jaxops.use_implementation("reference"):
        ...     jaxops.explain(jaxops.dot_product_attention, x, x, x)[0].implementation
        'reference'
    """
    check_implementation(name, "name")
    with _preferred(name):
        yield
