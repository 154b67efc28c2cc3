"""Calls a kernel or a tiled loop as one primitive, so that `vmap` and sharding see it whole.

Left to itself, `vmap` would turn the code's branches into selects and its slices into gathers, and
the partitioner would gather its operands. The primitive also waits until lowering to decide its
`Target`, so a call that is placed on the CPU, or exported for a GPU, gets the code that suits it.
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

from jaxops.core import partitioning, sharding, symbolic
from jaxops.core.autodiff import jvp_of_nonzero
from jaxops.core.backends import Backend, Target
from jaxops.core.device import default_platform
from jaxops.core.origin import Origin, origin_of
from jaxops.core.tracing import outlined


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OpaqueCall:
    """One pass of an op, with its static options bound.

    Attributes:
        name: shown in jaxprs and profiles.
        function: takes a `Target`, then the operands, and returns the results.
        differentiable_forward: takes the operands, and returns the same results in plain JAX.
            It also serves for a shape that is symbolic.
        signature: the labels of their axes.
        kernel: gives the back end of the custom call that `function` makes for a target, or None.
        broadcasts: set if every array has the same leading batch axes, any number of them. It
            lists the operands that may have size 1 there. `vmap` then adds one more batch axis.
        loops_over_batch: whether its XLA form for a CPU loops over or merges a shardable axis.
        outlined: whether that form may be compiled once for all layers; see `tracing.outlined`.
    """

    name: str
    function: Callable[..., Sequence[Array]]
    differentiable_forward: sharding.Function
    signature: sharding.Signature
    kernel: Callable[[Target], Backend | None]
    broadcasts: frozenset[int] | None = None
    loops_over_batch: bool = False
    outlined: bool = False

    def __repr__(self) -> str:
        return self.name


def call_opaque(call: OpaqueCall, operands: Sequence[Array]) -> Sequence[Array]:
    """Runs `call` on `operands`, each device on its own shard."""
    if sharding.is_explicitly_sharded(operands):
        local = lambda *shards: call_opaque(call, shards)  # noqa: E731
        return sharding.on_explicit_shards(local, call.signature, operands)
    operands = sharding.vary_like(list(operands))
    # Bare shapes: inside the call nothing need be marked as varying over `shard_map` axes.
    shapes = tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands)
    forms = _Forms(call, shapes, partitioning.may_be_auto_sharded(operands))
    return _opaque_p.bind(*operands, call=call, forms=forms, jaxpr=forms.expected)


class _Forms:
    """Traces a call for each target that is asked of it, once."""

    def __init__(self, call: OpaqueCall, shapes: Sequence[Any], may_split: bool) -> None:
        self.call, self.shapes, self.may_split = call, shapes, may_split
        self.traced = functools.cache(self._trace)
        target = Target(default_platform())
        self.expected = self.traced(target, False)
        # The Pallas interpreter works through ordered callbacks, which cannot be partitioned.
        self.has_rule = may_split and self._wants_rule(target) and not self.expected.effects
        if self.has_rule:  # JAX tells a rule of the devices only if it finds one when tracing.
            self.expected = self.traced(target, True)

    def __repr__(self) -> str:
        return "..."

    def suited(self, platform: str, origin: Origin, context: Any) -> Any:
        """Returns the jaxpr for one platform of the module that `context` is lowering."""
        target = Target(platform)
        if target.on_cpu:  # Nothing else reads these, and each new target is traced anew.
            target = Target(platform, False, origin, context.lowering_parameters.for_export)
        if self.expected.effects:
            return self.expected
        if not self.may_split or getattr(context.axis_context, "num_devices", None) == 1:
            return self.traced(target, False)
        kernel = self.call.kernel(target)
        essential = kernel is not None and not kernel.replaceable
        if self.has_rule and self._wants_rule(target) and partitioning.allows(context, essential):
            # A cached program skips its rules, which would compile the CPU's kernels. So, like an
            # exported one, it holds none.
            alone = target.on_cpu and partitioning.is_cached() and not essential
            return self.traced(Target(platform, exported=alone), True)
        return self.traced(target._replace(partitioned=True), False)

    def _wants_rule(self, target: Target) -> bool:
        stored = target.origin is Origin.STORED  # A sharding rule stores its operands.
        loops = target.on_cpu and self.call.loops_over_batch and stored
        return loops or self.call.kernel(target) is not None

    def _trace(self, target: Target, with_rule: bool) -> Any:
        call = self.call
        function: sharding.Function
        function = jax.named_call(functools.partial(call.function, target), name=call.name)
        tuned = target.on_cpu and not (target.partitioned or target.exported or with_rule)
        if call.outlined and tuned and call.kernel(target) is None:
            function = outlined(function)
        if with_rule:
            whole = self.traced(target, False)
            function = partitioning.on_auto_shards(function, call.signature, whole)
        elif symbolic.any_symbolic(self.shapes):
            loops = call.loops_over_batch and call.broadcasts is not None
            function = (
                symbolic.one_at_a_time(function, call.signature)
                if loops
                else call.differentiable_forward
            )
        return jax.make_jaxpr(function)(*self.shapes)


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


def _evaluate(*operands: Array, **params: Any) -> Sequence[Array]:
    # Compiled even under `jax.disable_jit`, as any primitive is. Step by step, `jax.debug_nans`
    # would stop at values that never reach a result. It is bound again, since only lowering sees
    # where the operands lie.
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: _opaque_p.bind(*xs, **params))(*operands)


def _find_origin(ctx: Any, *values: Any, forms: _Forms, jaxpr: Any, **_: Any) -> Any:
    origin = origin_of(values[0], ctx.module_context.symbol_table)
    placed = functools.partial(_placed_p.bind, forms=forms, jaxpr=jaxpr, origin=origin)
    return mlir.lower_fun(placed)(ctx, *values)


def _lower(platform: str, ctx: Any, *values: Any, forms: _Forms, origin: Origin, **_: Any) -> Any:
    jaxpr = forms.suited(platform, origin, ctx.module_context)
    inner = ctx.replace(avals_in=jaxpr.in_avals, avals_out=jaxpr.out_avals)
    results = mlir.lower_fun(jaxpr_as_fun(jaxpr))(inner, *values)
    if inner.tokens_out is not None:
        ctx.set_tokens_out(inner.tokens_out)
    return results


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: OpaqueCall, jaxpr: Any, **_: Any
) -> tuple[Sequence[Array], list[int]]:
    shared = {i for i, axis in enumerate(axes) if axis is None}
    if call.broadcasts is not None:
        shared &= call.broadcasts
    in_axes = tuple(None if i in shared else 0 for i in range(len(operands)))
    operands = jax.vmap(lambda *xs: xs, tuple(axes), in_axes)(*operands)
    size = operands[in_axes.index(0)].shape[0]
    if size == 0:  # Handled here, so that no implementation sees an empty axis.
        nothing = [jnp.zeros((0, *y.shape), y.dtype) for y in jaxpr.out_avals]
        return sharding.vary_like(nothing, operands), [0] * len(nothing)
    depth = max(map(len, call.signature.operands + call.signature.results))
    label = sharding.visible_labels((f"mapped{depth}",), (size,))

    shared_label: sharding.Labels = ()
    if call.broadcasts is None:
        function, differentiable_forward = (
            _mapped(call.function, in_axes),
            jax.vmap(call.differentiable_forward, in_axes),
        )
        call = dataclasses.replace(
            call, function=function, differentiable_forward=differentiable_forward
        )
    else:
        shared_label = (None,)
        operands = [jnp.expand_dims(x, 0) if i in shared else x for i, x in enumerate(operands)]
    signature = sharding.Signature(
        tuple(
            (shared_label if i in shared else label) + labels
            for i, labels in enumerate(call.signature.operands)
        ),
        tuple(label + labels for labels in call.signature.results),
        call.signature.join,
    )
    results = call_opaque(dataclasses.replace(call, signature=signature), operands)
    return results, [0] * len(results)


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], *, call: OpaqueCall, **params: Any
) -> tuple[Any, Any]:
    d_results = jvp_of_nonzero(call.differentiable_forward, tuple(operands), tuple(tangents))
    return _opaque_p.bind(*operands, call=call, **params), list(d_results)


def _mapped(function: Callable[..., Any], in_axes: tuple[int | None, ...]) -> Callable[..., Any]:
    return lambda target, *xs: jax.vmap(functools.partial(function, target), in_axes)(*xs)


def _primitive(name: str) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    # Lowering expands any high-level primitive in the call, so JAX need not look inside for one.
    primitive.is_high = lambda *_, **__: False  # type: ignore[method-assign]
    primitive.def_effectful_abstract_eval(_abstract_eval)
    return primitive


_opaque_p = _primitive("jaxops_call")
_opaque_p.def_impl(_evaluate)
batching.primitive_batchers[_opaque_p] = _batch
ad.primitive_jvps[_opaque_p] = _jvp
# A cached rule would get a function's arguments in place of the operands, and see no origin. So
# that is found first, and the rules of a second primitive, which JAX does cache, do the rest.
mlir.register_lowering(_opaque_p, _find_origin, cacheable=False)
_placed_p = _primitive("jaxops_placed_call")
mlir.register_lowering(_placed_p, functools.partial(_lower, "other"))
for _platform in ("cpu", "cuda"):
    mlir.register_lowering(_placed_p, functools.partial(_lower, _platform), platform=_platform)
