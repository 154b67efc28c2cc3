"""Keys and values that are stored narrow or with a scale, and are widened a chunk at a time."""

import dataclasses
from typing import Any

from jaxops.core.casts import is_float8
from jaxops.xla.attention import views
from jaxops.xla.attention.problem import Problem

_CACHED = ("key", "value")


def with_true_values(problem: Problem) -> Problem:
    """Returns the problem with dequantizing views of the keys and values, and no scales."""
    changes: dict[str, Any] = {"wanted": problem.wanted}
    for name in _CACHED:
        x, scale = getattr(problem, name), getattr(problem, f"{name}_scale")
        if problem.on_cpu and is_float8(x.dtype):
            x = views.viewed(x, x.shape, on_cpu=True)
        changes[name] = views.scaled(x, None if scale is None else scale[..., None])
        if f"{name}_scale" in problem.wanted:
            changes["wanted"] |= {name}
    return dataclasses.replace(problem, key_scale=None, value_scale=None, **changes)
