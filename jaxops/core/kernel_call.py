"""Calls a kernel as one primitive, so that `vmap` and sharding see it whole.

A kernel here is any hand-scheduled function, on Pallas or on XLA loops. Left to itself, `vmap`
would turn its branches into selects and its slices into gathers, and the partitioner would
gather its operands. The primitive also waits until lowering to settle the platform, so a call
that is placed on the CPU, or exported for a GPU, gets the code that suits it.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from jaxops.core import sharding
from jaxops.core.autodiff import jvp_of_nonzero
from jaxops.core.device import default_device


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class KernelCall:
    """A kernel with its static options bound.

    Attributes:
        name: shown in jaxprs and profiles.
        function: takes `on_cpu`, then the operands, and returns the results.
        twin: takes the operands, and returns the same results in JAX that can be differentiated.
            `core.autodiff` normally differentiates in its place, but JAX can strip a `custom_jvp`
            from the body of a `scan` that it has differentiated once.
        signature: the labels of their axes.
        broadcasts: set if every array has the same leading batch axes, any number of them. It
            lists the operands that may have size 1 there. `vmap` then adds one more batch axis.
    """

    name: str
    function: Callable[..., Sequence[Array]]
    twin: sharding.Function
    signature: sharding.Signature
    broadcasts: frozenset[int] | None = None

    def __repr__(self) -> str:
        return self.name


def call_kernel(call: KernelCall, operands: Sequence[Array]) -> Sequence[Array]:
    """Runs `call` on `operands`, each device on its own shard."""
    if sharding.is_explicitly_sharded(operands):
        local = lambda *shards: call_kernel(call, shards)  # noqa: E731
        return sharding.on_explicit_shards(local, call.signature, operands)
    operands = sharding.vary_like(list(operands))
    on_cpu, partition = default_device().platform == "cpu", sharding.may_be_auto_sharded(operands)
    jaxpr = _trace(call, operands, on_cpu, partition)
    return _kernel_p.bind(*operands, call=call, jaxpr=jaxpr, on_cpu=on_cpu, partition=partition)


def _trace(call: KernelCall, operands: Sequence[Any], on_cpu: bool, partition: bool) -> Any:
    # Bare shapes: inside the kernel nothing need be marked as varying over `shard_map` axes.
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands]
    function: sharding.Function
    function = jax.named_call(functools.partial(call.function, on_cpu), name=call.name)
    jaxpr = jax.make_jaxpr(function)(*shapes)
    # The Pallas interpreter works through ordered callbacks, which cannot be partitioned.
    if partition and not jaxpr.effects:
        function = sharding.on_auto_shards(function, call.signature, jaxpr)
        jaxpr = jax.make_jaxpr(function)(*shapes)
    return jaxpr


def _abstract_eval(*operands: Any, jaxpr: Any, **_: Any) -> tuple[list[Any], Any]:
    first = operands[0]  # All of them vary over the same axes, and so do the results.
    results = [
        first.update(
            shape=y.shape,
            dtype=y.dtype,
            weak_type=False,
            sharding=first.sharding.update(spec=PartitionSpec(*[None] * y.ndim)),
        )
        for y in jaxpr.out_avals
    ]
    return results, jaxpr.effects


def _lower(
    for_cpu: bool,
    ctx: Any,
    *values: Any,
    call: KernelCall,
    jaxpr: Any,
    on_cpu: bool,
    partition: bool,
) -> Any:
    # A partitioning rule is a Python callback, which an exported program cannot hold.
    wanted = (for_cpu, partition and not ctx.module_context.lowering_parameters.for_export)
    if wanted != (on_cpu, partition) and not jaxpr.effects:
        jaxpr = _trace(call, jaxpr.in_avals, *wanted)
    inner = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    results = mlir.lower_fun(jaxpr_as_fun(jaxpr))(inner, *values)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: KernelCall, jaxpr: Any, **_: Any
) -> tuple[Sequence[Array], list[int]]:
    shared = {i for i, axis in enumerate(axes) if axis is None}
    if call.broadcasts is not None:
        shared &= call.broadcasts
    in_axes = tuple(None if i in shared else 0 for i in range(len(operands)))
    operands = jax.vmap(lambda *xs: xs, tuple(axes), in_axes)(*operands)
    size = operands[in_axes.index(0)].shape[0]
    if size == 0:  # No kernel need cope with an empty axis.
        nothing = [jnp.zeros((0, *y.shape), y.dtype) for y in jaxpr.out_avals]
        return sharding.vary_like(nothing, operands), [0] * len(nothing)
    depth = max(map(len, call.signature.operands + call.signature.results))
    label = sharding.visible_labels((f"mapped{depth}",), (size,))

    shared_label: sharding.Labels = ()
    if call.broadcasts is None:
        function, twin = _mapped(call.function, in_axes), jax.vmap(call.twin, in_axes)
        call = dataclasses.replace(call, function=function, twin=twin)
    else:
        shared_label = (None,)
        operands = [jnp.expand_dims(x, 0) if i in shared else x for i, x in enumerate(operands)]
    signature = sharding.Signature(
        tuple(
            (shared_label if i in shared else label) + labels
            for i, labels in enumerate(call.signature.operands)
        ),
        tuple(label + labels for labels in call.signature.results),
    )
    results = call_kernel(dataclasses.replace(call, signature=signature), operands)
    return results, [0] * len(results)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, call: KernelCall, **params: Any
) -> tuple[Any, Any]:
    d_results = jvp_of_nonzero(call.twin, tuple(operands), tuple(tangents))
    return _kernel_p.bind(*operands, call=call, **params), list(d_results)


def _mapped(function: Callable[..., Any], in_axes: tuple[int | None, ...]) -> Callable[..., Any]:
    return lambda on_cpu, *xs: jax.vmap(functools.partial(function, on_cpu), in_axes)(*xs)


_kernel_p = Primitive("jaxops_kernel")
_kernel_p.multiple_results = True
# Lowering expands any high-level primitive in the kernel, so JAX need not look inside for one.
_kernel_p.is_high = lambda *_, **__: False  # type: ignore[method-assign]
_kernel_p.def_impl(lambda *operands, call, on_cpu, **_: call.function(on_cpu, *operands))
_kernel_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(_kernel_p, functools.partial(_lower, False))
mlir.register_lowering(_kernel_p, functools.partial(_lower, True), platform="cpu")
batching.primitive_batchers[_kernel_p] = _batch
ad.primitive_jvps[_kernel_p] = _jvp
