"""Teaches the compiler to run a call on each device's shard of an Auto mesh."""

import hashlib
import math
import re
import uuid
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxops.core.sharding import (
    Function,
    Labels,
    Signature,
    label_sizes,
    specs_of,
    split_labels,
    summing_shards,
)

_STABLE_KEYS = "jax_remove_custom_partitioning_ptr_from_cache_key"


def on_auto_mesh(arrays: Sequence[Array]) -> bool:
    """Tells whether `arrays` are known to lie on a mesh over which the compiler may split them."""
    meshes = [jax.typeof(x).sharding.mesh for x in arrays]
    return any(mesh.shape[axis] > 1 for mesh in meshes for axis in mesh.auto_axes)


def may_be_auto_sharded(arrays: Sequence[Array]) -> bool:
    """Also counts arrays with no mesh, which `jit`'s `in_shardings` can still split."""
    if all(jax.typeof(x).sharding.mesh.empty for x in arrays):
        return jax.device_count() > 1
    return on_auto_mesh(arrays)


def is_cached() -> bool:
    """Tells whether the persistent compilation cache is on."""
    config: Any = jax.config
    return bool(config.jax_enable_compilation_cache and config.jax_compilation_cache_dir)


def allows(context: Any, essential: bool) -> bool:
    """Tells whether the module that `context` is lowering should hold a partitioning rule.

    A rule is a Python callback. An exported program cannot hold one, inside `shard_map` it is told
    nothing of the mesh, and its address keeps a program out of the persistent compilation cache.
    It is `essential` to code that the compiler has no other way to split.
    """
    if context.lowering_parameters.for_export or hasattr(context.axis_context, "manual_axes"):
        return False
    if not is_cached() or getattr(jax.config, _STABLE_KEYS):
        return True
    if essential:
        warnings.warn(
            "a kernel on an Auto mesh makes this program miss the persistent compilation "
            f"cache; use an Explicit mesh, or call jax.config.update({_STABLE_KEYS!r}, True)",
            stacklevel=2,
        )
    return essential


def on_auto_shards(function: Function, signature: Signature, whole: Any) -> Function:
    """Gives `function` a rule that runs it on each shard. `whole` is its jaxpr on one device."""

    def partition(_: Any, operands: Sequence[Any], __: Any) -> tuple[Any, ...]:
        mesh, specs = _decode(operands)
        split = split_labels(signature, mesh, operands, specs)

        def shardings(labels: Sequence[Labels]) -> tuple[NamedSharding, ...]:
            return tuple(NamedSharding(mesh, spec) for spec in specs_of(labels, split))

        def local(*shards: Array) -> Sequence[Array]:
            # Under the user's Explicit mesh, a new array would get a sharding that XLA cannot run.
            with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
                return summing_shards(function, signature, split)(*shards)

        return mesh, local, shardings(signature.results), shardings(signature.operands)

    # `custom_partitioning` refuses a function with array constants, unless a `jit` holds them.
    on_one_device = jax.jit(jaxpr_as_fun(whole))
    partitioned: Any = custom_partitioning(lambda *xs: tuple(on_one_device(*xs)))
    rule, factors = _shardy_rule(signature, whole.in_avals, whole.out_avals)
    partitioned.def_partition(partition, decode_shardings=False, sharding_rule=rule, **factors)
    if not getattr(jax.config, _STABLE_KEYS):
        return partitioned
    # With the rule's address left out of the cache's key, nothing else would tell two ops apart.
    text = re.sub(r" at 0x[0-9a-f]+", "", str(whole))
    if "jaxops_kernel" in text:
        # A CPU kernel is compiled when the rule runs, which it does not for a cached program. Nor
        # does the text show the kernel's options. So such a program must never be found again.
        text = uuid.uuid4().hex

    def marked(*arrays: Array) -> Sequence[Array]:
        with set_xla_metadata(jaxops=hashlib.sha256(text.encode()).hexdigest()):
            return partitioned(*arrays)

    return marked


def _decode(operands: Sequence[Any]) -> tuple[Mesh, list[list[tuple[str, ...] | None]]]:
    """Returns a mesh whose axes have prime sizes, and each operand's spec on it.

    The user's mesh will not do: after a reshape, an axis may be split over part of a mesh axis.
    """
    count = len(operands[0].sharding.device_set)
    devices, columns = [], []
    for x in operands:
        # The keys follow the devices' order in the program. This shape divides evenly in any case.
        pieces = x.sharding.devices_indices_map((count,) * x.ndim)
        devices = list(pieces)
        for axis in range(x.ndim):
            spans = [range(count)[index[axis]] for index in pieces.values()]
            columns.append(np.array([span.start // len(span) for span in spans]))

    sizes: list[int] = []
    while (stride := math.prod(sizes)) < count:
        rest = count // stride
        fits = (n for n in range(2, rest) if rest % n == 0 and _are_even(columns, n, stride))
        sizes.append(next(fits, rest))
    names = [f"factor{i}" for i in range(len(sizes))]
    strides = np.cumprod([1, *sizes[:-1]])
    digits = np.arange(count)[:, None] // strides % sizes

    def entry(shard: Any) -> tuple[str, ...] | None:
        """Finds the mesh axes whose coordinates spell out each device's shard."""
        weights = shard[strides]
        used = sorted(np.flatnonzero(weights), key=lambda i: -weights[i])
        if not used:
            return None
        spelt = np.ravel_multi_index(digits.T[used], [sizes[i] for i in used])
        return tuple(names[i] for i in used) if np.array_equal(spelt, shard) else None

    entries = map(entry, columns)
    mesh = Mesh(np.array(devices).reshape(sizes[::-1]), tuple(names[::-1]))
    return mesh, [[next(entries) for _ in x.shape] for x in operands]


def _are_even(columns: Sequence[Any], size: int, stride: int) -> bool:
    """Tells whether every shard number rises by one amount along such an axis of the devices."""
    return all(np.ptp(np.diff(c.reshape(-1, size, stride), axis=1)) == 0 for c in columns)


def _shardy_rule(
    signature: Signature, operands: Sequence[Any], results: Sequence[Any]
) -> tuple[str, dict[str, Any]]:
    """Spells the signature in Shardy's einsum notation; returns the rule and its keywords."""
    labelled = list(
        zip((*signature.operands, *signature.results), (*operands, *results), strict=True)
    )
    sizes = label_sizes(*zip(*labelled, strict=True))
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
