"""Keys and values that are stored narrow or with a scale, and are widened a chunk at a time."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core.casts import is_float8
from jaxops.xla.attention import views
from jaxops.xla.attention.problem import Problem

_CACHED = ("key", "value")


def with_true_values(problem: Problem) -> Problem:
    """Returns the same problem on views of the true keys and values, with no scales."""
    changes: dict[str, Any] = {"wanted": problem.wanted}
    for name in _CACHED:
        x, scale = getattr(problem, name), getattr(problem, f"{name}_scale")
        if problem.on_cpu and is_float8(x.dtype):
            x = views.viewed(x, x.shape, on_cpu=True)
        changes[name] = views.scaled(x, None if scale is None else scale[..., None])
        if f"{name}_scale" in problem.wanted:
            changes["wanted"] |= {name}
    return dataclasses.replace(problem, key_scale=None, value_scale=None, **changes)


def stored_gradients(problem: Problem, of_true: dict[str, Array]) -> dict[str, Array]:
    """Takes the gradients of the true keys and values on to the stored ones and their scales."""
    gradients = dict(of_true)
    for name in _CACHED:
        x, scale, d_true = getattr(problem, name), getattr(problem, f"{name}_scale"), of_true[name]
        if scale is not None and d_true is not None:
            gradients[name] = _product_like(x, d_true, scale[..., None])
            gradients[f"{name}_scale"] = _product_like(scale[..., None], d_true, x)[..., 0]
    return gradients


def _product_like(like: Array, d_true: Array, factor: Array) -> Array:
    terms = jnp.where(d_true == 0, 0, d_true * factor.astype(d_true.dtype))  # Padding may be NaN.
    shared = tuple(i for i, n in enumerate(like.shape) if n < terms.shape[i])
    return terms.sum(shared, keepdims=True)
