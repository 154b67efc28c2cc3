"""What kernels share about their operands: which they refuse, views of them, and `vmap`."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.llvm.codegen import formats
from jaxops.llvm.codegen.buffers import Buffer, row_major
from jaxops.llvm.codegen.values import Index

Arrays: TypeAlias = dict[str, Any]
# Positions are int32, and a loop may count a little past the end.
_LONGEST = 2**31 - 2**16


def unsupported_reason(**arrays: Array | None) -> str | None:
    """Returns why no kernel can read one of the arrays, or None."""
    for name, x in arrays.items():
        if x is not None and not formats.is_supported(x.dtype):
            return f"{name} is {x.dtype}"
    return unsupported_shape(*(x for x in arrays.values() if x is not None))


def unsupported_shape(*arrays: Array) -> str | None:
    """Returns why no kernel can take one of their shapes, or None."""
    sizes = [size for x in arrays for size in x.shape]
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "a symbolic shape is for an exported program, which cannot hold its kernels"
    if 0 in sizes:
        return "an axis is empty"
    return "positions do not fit int32" if max(sizes, default=0) > _LONGEST else None


def viewed(buffer: Buffer, dtype: Any, *shape: Index) -> Buffer:
    """Reads the memory of a whole operand or result as another array of as many bytes."""
    sizes = tuple(n if isinstance(n, int) else 0 for n in shape)
    return dataclasses.replace(
        buffer, dtype=np.dtype(dtype), shape=shape, strides=row_major(shape), traced_shape=sizes
    )


def size_of(*shape: Index) -> Index:
    """Returns the product of sizes, of which any may be read at run time."""
    return math.prod(shape)  # type: ignore[arg-type]


def as_one_batch(
    function: Callable[[Arrays, Arrays], Arrays],
    batched: Arrays,
    shared: Arrays,
    axes: Mapping[str, int] = {},
) -> Arrays:
    """Calls `function(batched, shared)`. Under `vmap` it gets one larger batch, in one call.

    Args:
        function: treats the rows of the batch independently. All of its results have that axis.
        batched: the arrays that have it too.
        shared: the others. If `vmap` maps one of them, each example takes a call of its own.
        axes: the batch axis of the operands and results where it is not the first.
    """
    call = jax.custom_batching.custom_vmap(function)

    @call.def_vmap
    def _(size: int, mapped: Any, batched: Arrays, shared: Arrays) -> tuple[Arrays, Any]:
        if any(jax.tree.leaves(mapped[1])):
            in_axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(mapped))
            results = jax.vmap(function, in_axes)(batched, shared)
            return results, dict.fromkeys(results, True)

        def merged(name: str, x: Array) -> Array:
            axis = axes.get(name, 0)
            x = x if mapped[0][name] else lax.broadcast(x, (size,))
            return lax.collapse(jnp.moveaxis(x, 0, axis), axis, axis + 2)

        def split(y: Array, axis: int) -> Array:
            return jnp.moveaxis(y.reshape(*y.shape[:axis], size, -1, *y.shape[axis + 1 :]), axis, 0)

        larger = {name: merged(name, x) for name, x in batched.items()}
        results = as_one_batch(function, larger, shared, axes)
        results = {name: split(y, axes.get(name, 0)) for name, y in results.items()}
        return results, dict.fromkeys(results, True)

    return call({name: x for name, x in batched.items() if x is not None}, shared)
