"""Runs an implementation on each device's own shard, for any kind of mesh.

An op labels the axes of its arrays. Axes with one label are split together, and the op is
independent along them; an axis labelled None is needed whole. From the labels alone, this module
builds a `shard_map` for Explicit meshes, where shardings are part of an array's type, and a
`custom_partitioning` for Auto meshes, where only the compiler knows them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax import Array, lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.extend.core import jaxpr_as_fun
from jax.sharding import NamedSharding, PartitionSpec

Labels: TypeAlias = tuple[str | None, ...]
Function: TypeAlias = Callable[..., Sequence[Array]]
_MeshAxes: TypeAlias = dict[str, tuple[str, ...]]


class Signature(NamedTuple):
    """The labels of each operand's and each result's axes."""

    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]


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


def may_be_auto_sharded(arrays: Sequence[Array]) -> bool:
    """Tells whether the compiler might split any of `arrays` over devices."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    mesh = next((m for m in meshes if not m.empty), None)
    if mesh is None:
        return jax.device_count() > 1
    return any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)


def resharded(signature: Signature, arrays: Sequence[Array]) -> Sequence[Array]:
    """On an Explicit mesh, splits axes with one label alike, and gathers the unlabelled ones."""
    if not is_explicitly_sharded(arrays):
        return arrays
    mesh, split = _explicit_split(signature, arrays)
    specs = _specs(signature.operands, split)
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
            _summing_shards(function, signature, split),
            in_specs=_specs(signature.operands, split),
            out_specs=_specs(signature.results, split),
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
            out_sharding=_specs(signature.results, split),
        )(*arrays)


def on_auto_shards(
    function: Function,
    signature: Signature,
    whole: Any,
) -> Function:
    """Teaches the compiler to run `function` on each shard. `whole` is its jaxpr on one device."""

    def partition(mesh: Any, operands: Sequence[Any], _: Any) -> tuple[Any, ...]:
        split = _split(signature, mesh, operands, [x.sharding for x in operands])

        def shardings(labels: Sequence[Labels]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in _specs(labels, split))

        local = _summing_shards(function, signature, split)
        return mesh, local, shardings(signature.results), shardings(signature.operands)

    # `custom_partitioning` refuses a function with array constants, unless a `jit` holds them.
    on_one_device = jax.jit(jaxpr_as_fun(whole))
    partitioned: Any = custom_partitioning(lambda *xs: tuple(on_one_device(*xs)))
    rule, factors = _shardy_rule(signature, whole.in_avals, whole.out_avals)
    partitioned.def_partition(partition=partition, sharding_rule=rule, **factors)
    return partitioned


def _explicit_split(signature: Signature, arrays: Sequence[Array]) -> tuple[Any, _MeshAxes]:
    shardings = [jax.typeof(x).sharding for x in arrays]
    mesh = next(s.mesh for s in shardings if not s.mesh.empty)
    return mesh, _split(signature, mesh, arrays, shardings)


def _label_sizes(labels: Sequence[Labels], arrays: Sequence[Any]) -> dict[str, int]:
    """Returns how finely each label can be split. Query and key heads share one, for instance."""
    sizes: dict[str, int] = {}
    for axes, x in zip(labels, arrays, strict=True):
        for label, size in zip(axes, x.shape, strict=True):
            if label is not None:
                sizes[label] = math.gcd(sizes.get(label, 0), size)
    return sizes


def _split(
    signature: Signature, mesh: Any, arrays: Sequence[Any], shardings: Sequence[Any]
) -> _MeshAxes:
    """Gives each label the mesh axes over which the first operand that splits it does so."""
    sizes = _label_sizes(signature.operands, arrays)
    split: _MeshAxes = {}
    for labels, sharding in zip(signature.operands, shardings, strict=True):
        for label, entry in zip(labels, getattr(sharding, "spec", ()), strict=False):
            if label is None or entry is None or label in split:
                continue
            axes = (entry,) if isinstance(entry, str) else tuple(entry)
            taken = {axis for used in split.values() for axis in used}
            if taken.isdisjoint(axes) and sizes[label] % math.prod(map(mesh.shape.get, axes)) == 0:
                split[label] = axes
    return split


def _specs(labels: Sequence[Labels], split: _MeshAxes) -> tuple[PartitionSpec, ...]:
    return tuple(PartitionSpec(*(split.get(a) if a else None for a in axes)) for axes in labels)


def _summing_shards(function: Function, signature: Signature, split: _MeshAxes) -> Function:
    """Sums each result over the split labels that it lacks, as a shared gradient needs."""

    def local(*arrays: Array) -> tuple[Array, ...]:
        results = []
        for y, labels in zip(function(*arrays), signature.results, strict=True):
            axes = tuple(axis for label in split if label not in labels for axis in split[label])
            results.append(lax.psum(y, axes) if axes else y)
        return tuple(results)

    return local


def _shardy_rule(
    signature: Signature, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[str, dict[str, Any]]:
    """Spells the signature in Shardy's einsum notation; returns the rule and its keywords."""
    labelled = list(
        zip((*signature.operands, *signature.results), (*operands, *results), strict=True)
    )
    sizes = _label_sizes(*zip(*labelled, strict=True))
    factor_sizes: dict[str, int] = {}
    whole: list[str] = []

    def factor(label: str | None, size: int) -> str:
        if label is None or sizes[label] == 1:
            whole.append(f"whole{len(whole)}")
            return whole[-1]
        if size == sizes[label]:
            return label
        factor_sizes[f"{label}_{size}"] = size // sizes[label]
        return f"({label} {label}_{size})"

    terms = [" ".join(map(factor, labels, x.shape)) for labels, x in labelled]
    rule = f"{', '.join(terms[: len(operands)])} -> {', '.join(terms[len(operands) :])}"
    return rule, {"need_replication_factors": tuple(whole), **factor_sizes}
