"""Sizes that are not known when tracing, as `jax.export` allows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.arguments import accumulation_dtype
from jaxops.core.sharding import Function, Labels, Signature


def any_symbolic(arrays: Sequence[Any]) -> bool:
    """Tells whether any of `arrays` has a symbolic size."""
    return any(jax.export.is_symbolic_dim(n) for x in arrays for n in x.shape)


def symbolic_axes(signature: Signature, arrays: Sequence[Any]) -> dict[str | None, Any]:
    """Returns each symbolic size by its axis's label."""
    return {
        label: n
        for labels, x in zip(signature.operands, arrays, strict=True)
        for label, n in zip(labels, x.shape, strict=True)
        if jax.export.is_symbolic_dim(n)
    }


def one_at_a_time(function: Function, signature: Signature) -> Function:
    """Loops over the labelled axes of symbolic size, so that `function` sees static shapes."""

    def looped(*arrays: Array) -> Sequence[Array]:
        if not (axes := symbolic_axes(signature, arrays)):
            return function(*arrays)
        label, size = axes.popitem()

        def results(i: Array) -> Sequence[Array]:
            def cut(x: Array, labels: Labels) -> Array:
                if label not in labels:
                    return x
                return lax.dynamic_slice_in_dim(x, i, 1, labels.index(label))

            return looped(*map(cut, arrays, signature.operands))

        def start(y: Any, labels: Labels) -> Array:
            shape = [size if a == label else n for a, n in zip(labels, y.shape, strict=True)]
            return jnp.zeros(shape, y.dtype if label in labels else accumulation_dtype(y.dtype))

        def paste(i: Array, total: Array, y: Array, labels: Labels) -> Array:
            if label not in labels:  # The gradient of an operand that the rows share.
                return total + y
            return lax.dynamic_update_slice_in_dim(total, y, i, labels.index(label))

        def step(totals: list[Array], i: Array) -> tuple[list[Array], None]:
            parts = zip(totals, results(i), signature.results, strict=True)
            return [paste(i, *part) for part in parts], None

        shapes = jax.eval_shape(results, 0)
        totals, _ = lax.scan(step, list(map(start, shapes, signature.results)), jnp.arange(size))
        return [total.astype(y.dtype) for total, y in zip(totals, shapes, strict=True)]

    return looped
