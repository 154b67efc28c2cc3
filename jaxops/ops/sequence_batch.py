"""What the ops on padded sequences share: lengths, and any number of batch axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core import sharding
from jaxops.core.arguments import (
    as_floating,
    as_positions,
    check_broadcasts_to,
    clamp_positions,
)


def as_sequences(x: Any, name: str, form: str) -> Array:
    """Reads floating-point sequences [..., T, features]. Errors show the shape as `form`."""
    x = as_floating(x, name)
    if x.ndim < 2:
        raise ValueError(f"{name} must have shape {form}, got {x.shape}; add a time axis")
    return x


def as_lengths(lengths: Any, batch: tuple[int, ...], steps: int) -> Any:
    """Reads the optional lengths of a batch of sequences."""
    if lengths is None:
        return None
    lengths = as_positions(lengths, "lengths", low=0, high=steps)
    check_broadcasts_to(lengths.shape, batch, "lengths", "the batch axes")
    return lengths


def within_lengths(lengths: Array, steps: int) -> Array:
    """Returns a mask [..., T] of the steps that are not padding."""
    return jnp.arange(steps) < clamp_positions(lengths, 0, steps)[..., None]


def over_batch(
    function: Callable[[Any, Any], Sequence[Array]],
    batch: tuple[int, ...],
    batched: Any,
    shared: Any,
    *,
    num_results: int,
) -> Sequence[Array]:
    """Calls `function(batched, shared)` with one batch axis, under any kind of sharding.

    Args:
        function: treats rows independently. Each of its results has the batch axis in front.
        batch: the batch axes.
        batched: a pytree of arrays that start with the batch axes.
        shared: a pytree of arrays that serve the whole batch.
        num_results: how many results `function` has.
    """
    arrays, tree = jax.tree.flatten(sharding.vary_like((batched, shared)))

    def flat(*arrays: Array) -> list[Array]:
        batched, shared = jax.tree.unflatten(tree, arrays)
        local = arrays[0].shape[: len(batch)]  # One device's share of the batch.
        rows = jax.tree.map(lambda x: x.reshape(math.prod(local), *x.shape[len(batch) :]), batched)
        return [y.reshape(local + y.shape[1:]) for y in function(rows, shared)]

    labels: sharding.Labels = tuple(f"batch{axis}" for axis in range(len(batch)))
    operands = [labels + (None,) * (x.ndim - len(batch)) for x in jax.tree.leaves(batched)]
    operands += [(None,) * x.ndim for x in jax.tree.leaves(shared)]
    signature = sharding.Signature(tuple(operands), (labels,) * num_results)
    if sharding.is_explicitly_sharded(arrays):
        return sharding.on_explicit_shards(flat, signature, arrays)
    return flat(*arrays)


def allowing_gathers(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a function of unsharded arrays index a shared table, under any `vmap`.

    If the mapped axis is split over an Explicit mesh axis, JAX cannot type such a gather.
    """

    def wrapper(*args: Any) -> Any:
        meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(args))
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
        if mesh is None:
            return function(*args)
        with jax.sharding.use_abstract_mesh(mesh):
            whole = jax.sharding.PartitionSpec()
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)(
                *args
            )

    return wrapper
