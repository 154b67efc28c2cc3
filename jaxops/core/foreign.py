"""The one boundary at which arrays of other libraries enter and leave."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

P = ParamSpec("P")
R = TypeVar("R")


def accepts_foreign(function: Callable[P, R]) -> Callable[P, R]:
    """Lets a public op take another library's arrays, and return arrays of that library."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves = jax.tree.leaves((args, tuple(kwargs.values())))
        foreign = [leaf for leaf in leaves if is_foreign(leaf)]
        if not foreign:
            return function(*args, **kwargs)
        _check_one_library(foreign, function.__name__)
        # 64-bit mode keeps wide inputs intact, and gives integer results those libraries' type.
        with jax.enable_x64(True):
            args, kwargs = jax.tree.map(lambda x: to_jax(x) if is_foreign(x) else x, (args, kwargs))
            # The inputs may share memory with the caller's, who is free to change them next.
            results = jax.block_until_ready(function(*args, **kwargs))
            return jax.tree.map(functools.partial(_from_jax, like=foreign[0]), results)

    return wrapper


def is_foreign(x: Any) -> bool:
    """Tells whether `x` is an array of a library other than JAX and NumPy."""
    return hasattr(type(x), "__dlpack__") and not isinstance(x, jax.Array | np.ndarray)


def to_jax(x: Any) -> jax.Array:
    """Reads a foreign array. The result may share its memory."""
    if not _is_tensor(x):
        return jnp.asarray(np.from_dlpack(x))  # NumPy takes any strides.
    if x.requires_grad:
        raise ValueError(
            "got a tensor that requires grad, but PyTorch cannot differentiate through jaxops; "
            "pass tensor.detach()"
        )
    return jax.dlpack.from_dlpack(x.resolve_conj().resolve_neg().contiguous())


def _from_jax(y: Any, like: Any) -> Any:
    if not isinstance(y, jax.Array) or isinstance(y, jax.core.Tracer):
        return y
    # Both copy: the caller gets an array to write to, and JAX's buffers are immutable.
    if _is_tensor(like):
        return sys.modules["torch"].from_dlpack(y).clone()
    return like.__array_namespace__().asarray(np.array(y), device=like.device)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def _check_one_library(arrays: list[Any], op: str) -> None:
    libraries = {"torch" if _is_tensor(x) else type(x).__module__.split(".")[0] for x in arrays}
    if len(libraries) > 1:
        raise TypeError(
            f"{op} got arrays from {' and '.join(sorted(libraries))}; convert them to one library"
        )
