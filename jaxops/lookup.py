"""Finds any public op by name."""

import difflib
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxops import ports
from jaxops.core.foreign import accepts_foreign
from jaxops.core.preference import Implementation, check_implementation
from jaxops.enums import KernelType
from jaxops.enums.paddle import ACTIVATION_NAMES

_PADDLE_ALIASES = {**ACTIVATION_NAMES, **{f"k{kind.name.lower()}": kind for kind in KernelType}}


def get_kernel(
    name: str | KernelType | int, *, implementation: Implementation | None = None
) -> Callable[..., Any]:
    """Returns the public op called `name`.

    Args:
        name: one of `list_kernels()` in any case, a `KernelType`, or one of Paddle's aliases, such
            as "relu" for `vrelu`.
        implementation: binds the op's argument of that name. An op without one is plain JAX, which
            serves as "xla" and "reference" alike, and refuses "pallas".

    Raises:
        ValueError: for an unknown name. The message lists the nearest ones.

    Example:
        >>> jaxops.get_kernel("ArgMax") is jaxops.argmax
        True
        >>> jaxops.get_kernel("relu")(jnp.array([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    check_implementation(implementation)
    kind = _PADDLE_ALIASES.get(name.lower()) if isinstance(name, str) else KernelType.parse(name)
    key = str(name).lower() if kind is None else KernelType.string_for(kind)
    if key not in _ops():
        nearest = difflib.get_close_matches(key, _ops(), cutoff=0)
        raise ValueError(
            f"no kernel has the name {name!r}; the nearest are {', '.join(map(repr, nearest))}, "
            "and list_kernels() gives them all"
        )
    op = _ops()[key]
    if implementation is not None and _has_implementations(op):
        return functools.partial(op, implementation=implementation)
    if implementation == "pallas":
        raise ValueError(f"{key} has no implementation 'pallas'; leave implementation unset")
    return op


def list_kernels() -> list[str]:
    """Returns the name of every public op, those of the ports included, in alphabetical order.

    Example:
        >>> {"softmax", "lstm", "vrelu"} <= set(jaxops.list_kernels())
        True
    """
    return sorted(_ops())


@functools.cache
def _ops() -> Mapping[str, Callable[..., Any]]:
    """Collects the ops on first use, since the package imports this module."""
    modules = [importlib.import_module("jaxops"), *(getattr(ports, n) for n in ports.__all__)]
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    # Every op, and nothing else, is wrapped by `accepts_foreign`, whose wrappers share their code.
    wrapper = accepts_foreign(_ops).__code__
    return {name: x for name, x in public.items() if getattr(x, "__code__", None) is wrapper}


def _has_implementations(op: Callable[..., Any]) -> bool:
    """Tells whether `op` takes `implementation`, by name or among attention's `**options`."""
    parameters = inspect.signature(op).parameters.values()
    return any(p.name == "implementation" or p.kind is p.VAR_KEYWORD for p in parameters)
