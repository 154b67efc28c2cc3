"""Traces and checks a user's score and mask functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops.numerics import mods
from jaxops.numerics.mods import Mod

MaskFunction = Callable[[Array, Array, Array, Array], Any]
ScoreFunction = Callable[[Array, Array, Array, Array, Array], Any]
INDICES = (np.int32,) * 4


def read_mask_mod(function: Any) -> tuple[Mod, tuple[Any, ...]]:
    """Returns the function, and the arrays that it closes over."""
    _check_callable(function, "mask_mod", "b, h, q_idx, kv_idx")

    def checked(*indices: Array) -> Array:
        keep = _scalar(function, "mask_mod", "b, h, q_idx, kv_idx", indices)
        if keep.dtype != bool:
            raise TypeError(
                f"mask_mod must return a boolean, true to keep, got {keep.dtype}; "
                "return a comparison, or pass a function that gives logits as score_mod"
            )
        return keep

    return mods.trace(checked, *INDICES)[:2]


def read_score_mod(function: Any, dtype: Any) -> tuple[Mod, tuple[Any, ...]]:
    """Traces a score function on scores of `dtype`. Also returns the arrays it closes over."""
    _check_callable(function, "score_mod", "score, b, h, q_idx, kv_idx")

    def checked(*scalars: Array) -> Array:
        score = _scalar(function, "score_mod", "score, b, h, q_idx, kv_idx", scalars)
        if not jnp.issubdtype(score.dtype, jnp.floating):
            raise TypeError(
                f"score_mod must return a floating-point score, got {score.dtype}; "
                "pass a function that gives booleans as mask_mod"
            )
        return score.astype(dtype)

    return mods.trace(checked, dtype, *INDICES)[:2]


def _check_callable(function: Any, name: str, parameters: str) -> None:
    if not callable(function):
        raise TypeError(
            f"{name} must be a function of ({parameters}), got {type(function).__name__}; "
            "pass an array as mask or bias, and a BlockMask as block_mask"
        )


def _scalar(function: Any, name: str, parameters: str, scalars: Any) -> Array:
    try:
        result = function(*scalars)
    except jax.errors.JAXTypeError as error:
        raise TypeError(
            f"{name} gets traced scalars, and needed their values; use jnp.where, & and | in place "
            "of if, and and or, and index JAX arrays, not NumPy arrays or lists"
        ) from error
    except TypeError as error:
        raise TypeError(f"{name} failed on the scalars ({parameters}): {error}") from error
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must return one scalar, got {type(result).__name__}")
    if np.ndim(result):
        raise ValueError(
            f"{name} must return one scalar, got shape {np.shape(result)}; it is called for one "
            "pair of a query and a key, so index each array on all of its axes"
        )
    return jnp.asarray(result)
