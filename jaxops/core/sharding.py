"""Runs an implementation on each device's own shard.

An op labels the axes of its arrays. Axes with one label are split together, and the op is
independent along them; an axis labelled None is needed whole. From the labels alone, this module
builds a `shard_map` for Explicit meshes, where shardings are part of an array's type.
`core.partitioning` serves Auto meshes, where only the compiler knows them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec

Labels: TypeAlias = tuple[str | None, ...]
Function: TypeAlias = Callable[..., Sequence[Array]]
# Combines each shard's results over the mesh axes that split a label they lack, if not by a sum.
Join: TypeAlias = Callable[[Sequence[Array], tuple[str, ...]], Sequence[Array]]
_MeshAxes: TypeAlias = dict[str, tuple[str, ...]]


class Signature(NamedTuple):
    """The labels of each operand's and each result's axes, and perhaps a `Join` for the results."""

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    join: Join | None = None


def visible_labels(labels: Labels, shape: Sequence[int]) -> Labels:
    """Drops the labels of axes of size 1: they are broadcast, so every shard needs them whole."""
    return tuple(label if n not in (0, 1) else None for label, n in zip(labels, shape, strict=True))


def varying_axes(*arrays: Any) -> frozenset[str]:
    """Returns the axes of an enclosing `shard_map` over which any array in these pytrees varies."""
    return frozenset().union(*(jax.typeof(x).mat.varying for x in jax.tree.leaves(arrays)))


def vary_like(tree: Any, *others: Any) -> Any:
    """Marks each array in `tree` as varying over every `shard_map` axis that any array here does.

    Loop carries need this, and so does an operand whose gradient must be summed over shards.
    """
    axes = varying_axes(tree, *others)

    def cast(x: Array) -> Array:
        missing = tuple(sorted(axes - varying_axes(x)))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree)


def is_explicitly_sharded(arrays: Sequence[Array]) -> bool:
    """Tells whether any of `arrays` is split over an Explicit mesh axis."""
    return any(axis is not None for x in arrays for axis in jax.typeof(x).sharding.spec)


def resharded(signature: Signature, arrays: Sequence[Array]) -> Sequence[Array]:
    """On an Explicit mesh, splits axes with one label alike, and gathers the unlabelled ones."""
    if not is_explicitly_sharded(arrays):
        return arrays
    mesh, split = _explicit_split(signature, arrays)
    specs = specs_of(signature.operands, split)
    with jax.sharding.use_abstract_mesh(mesh):
        return [jax.sharding.reshard(x, spec) for x, spec in zip(arrays, specs, strict=True)]


def on_explicit_shards(
    function: Function, signature: Signature, arrays: Sequence[Array]
) -> Sequence[Array]:
    """Calls `function` on each shard of arrays that are split over Explicit mesh axes."""
    mesh, split = _explicit_split(signature, arrays)
    arrays = resharded(signature, arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        if not split:
            return function(*arrays)
        return jax.shard_map(
            summing_shards(function, signature, split),
            in_specs=specs_of(signature.operands, split),
            out_specs=specs_of(signature.results, split),
            # The other axes stay free for the compiler, or for a `vmap` over a sharded axis.
            axis_names=frozenset(itertools.chain(*split.values())),
            check_vma=False,
        )(*arrays)


def with_inferred_shardings(
    function: Function, signature: Signature, arrays: Sequence[Array]
) -> Sequence[Array]:
    """Calls plain JAX code, leaving it to the compiler to shard the steps inside."""
    if not is_explicitly_sharded(arrays):
        return function(*arrays)
    mesh, split = _explicit_split(signature, arrays)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *xs: tuple(function(*xs)),
            axes=mesh.explicit_axes,
            out_sharding=specs_of(signature.results, split),
        )(*arrays)


def _explicit_split(signature: Signature, arrays: Sequence[Array]) -> tuple[Any, _MeshAxes]:
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next(s.mesh for s in shardings if not s.mesh.empty)
    return mesh, split_labels(signature, mesh, arrays, [s.spec for s in shardings])


def label_sizes(labels: Sequence[Labels], arrays: Sequence[Any]) -> dict[str, int]:
    """Returns how finely each label can be split. Query and key heads share one, for instance."""
    sizes: dict[str, int] = {}
    for axes, x in zip(labels, arrays, strict=True):
        for label, size in zip(axes, x.shape, strict=True):
            if label is not None:
                sizes[label] = math.gcd(sizes.get(label, 0), size)
    return sizes


def split_labels(
    signature: Signature, mesh: Any, arrays: Sequence[Any], specs: Sequence[Any]
) -> _MeshAxes:
    """Gives each label the mesh axes over which the first operand that splits it does so."""
    sizes = label_sizes(signature.operands, arrays)
    split: _MeshAxes = {}
    for labels, spec in zip(signature.operands, specs, strict=True):
        for label, entry in zip(labels, spec, strict=False):
            if label is None or entry is None or label in split:
                continue
            axes = (entry,) if isinstance(entry, str) else tuple(entry)
            taken = {axis for used in split.values() for axis in used}
            if taken.isdisjoint(axes) and sizes[label] % math.prod(map(mesh.shape.get, axes)) == 0:
                split[label] = axes
    return split


def specs_of(labels: Sequence[Labels], split: _MeshAxes) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*(split.get(a) if a else None for a in axes)) for axes in labels)


def summing_shards(function: Function, signature: Signature, split: _MeshAxes) -> Function:
    """Sums each result over the split labels that it lacks, as a shared gradient needs."""

    def local(*arrays: Array) -> tuple[Array, ...]:
        results = function(*arrays)
        lacking = [
            tuple(axis for label in split if label not in labels for axis in split[label])
            for labels in signature.results
        ]
        if signature.join is not None and lacking[0]:
            return tuple(signature.join(results, lacking[0]))
        pairs = zip(results, lacking, strict=True)
        return tuple(lax.psum(y, axes) if axes else y for y, axes in pairs)

    return local
