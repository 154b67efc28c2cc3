"""Chooses an op's implementation, and runs it under the autodiff and sharding mechanisms.

Every implementation of an op takes the same canonical operands and static options, by name, and
returns the same tuple of outputs. An operand or option that is None is left out of the call. An
implementation that lacks a name which is in the call refuses it, so none is ever ignored. An
operand may be a tuple of arrays. Their labels and gradients go by `name.0`, `name.1` and so on.

The reference is a function. An XLA lowering or a Pallas kernel is a module with:

    Call                                   a class whose fields are the names that it knows
    forward(call) -> outputs
    backward(call, outputs, cotangents)    optional: gradients by name, in the operands' shapes
    unsupported_reason(call)                          optional: why it cannot take the call, or None
    slower_reason(call)                         optional: why it is passed over unless it is named
    differentiable_forward(call) -> outputs                  optional, XLA only: see `core.autodiff`

An unused output's cotangent is None. Beside the op's names, `Call` may have any of these fields:

    wanted                  the names of the operands whose gradient is needed; none for `forward`
    on_cpu, partitioned, origin, exported  an `opaque.Target`; for a predicate, its best guess
    capability, interpret, multiprocessors Pallas only: a `device.Gpu`

A call that the XLA lowering refuses goes to the reference, even if "xla" was named. An op with a
Pallas `backward` has an XLA one too, which must accept the outputs of either forward pass.
"""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from jax import Array

from jaxops.core import autodiff, sharding, symbolic
from jaxops.core.device import Gpu, default_device, target_gpu
from jaxops.core.explain import record
from jaxops.core.opaque import OpaqueCall, Target, call_opaque
from jaxops.core.partitioning import on_auto_mesh
from jaxops.core.preference import (
    IMPLEMENTATIONS,
    Implementation,
    preferred_implementation,
)
from jaxops.core.tracing import with_current_settings

# The labels of each operand's axes, by name, and of each output's.
Layout: TypeAlias = tuple[Mapping[str, sharding.Labels], Sequence[sharding.Labels]]


@dataclasses.dataclass(frozen=True)
class Saving:
    """How an op's forward pass changes when a backward pass may follow.

    Attributes:
        options: set for that pass, whose outputs the backward pass then gets.
        outputs: gives the usual outputs from those, and from the operands and options by name.
    """

    options: Mapping[str, Any]
    outputs: Callable[..., Sequence[Array]]


@dataclasses.dataclass(frozen=True)
class Op:
    """The implementations of one op.

    Attributes:
        reference: the obvious formula.
        xla: the module of the tuned lowering, or None if the formula is as fast.
        layout: labels the axes, given whichever operands and options it names.
        pallas: the name of the module of the Pallas kernel. It is imported on a GPU only.
        hints: the operands and options that only serve speed. An implementation may lack them.
        opaque: false if JAX may differentiate, map and shard the XLA lowering as it stands.
        broadcasts: whether all operands share leading batch axes, on which all but the first
            may have size 1. `vmap` then adds a batch axis and leaves the code as it is.
        loops_over_batch: see `OpaqueCall`. With `broadcasts`, batch axes may be symbolic.
        outlined: see `OpaqueCall`.
        saving: see `Saving`.
        checkpoint_names: what a policy of `jax.checkpoint` calls the outputs.
        join: see `sharding.Join`. The lowering's `backward` then gets the joined outputs.
    """

    reference: Callable[..., Sequence[Array]]
    xla: Any
    layout: Callable[..., Layout]
    pallas: str | None = None
    hints: frozenset[str] = frozenset()
    opaque: bool = True
    broadcasts: bool = False
    loops_over_batch: bool = False
    outlined: bool = False
    saving: Saving | None = None
    checkpoint_names: tuple[str, ...] = ()
    join: sharding.Join | None = None


def run(
    op: Op,
    name: str,
    operands: Mapping[str, Array | tuple[Array, ...] | None],
    implementation: Implementation | None,
    **options: Any,
) -> Sequence[Array]:
    """Runs `op`, known to the user as `name`, and returns its outputs."""
    present: dict[str, Array] = {}
    for key, x in operands.items():
        if isinstance(x, tuple):
            present |= {f"{key}.{i}": member for i, member in enumerate(x)}
        elif x is not None:
            present[key] = x
    options = {key: value for key, value in options.items() if value is not None}
    arrays = sharding.vary_like(tuple(present.values()))
    gpu = target_gpu() if op.pallas else "this op has no Pallas kernel"
    call = _Call(op, name, tuple(present), options, implementation, gpu)
    chosen = call.choose(arrays)

    if chosen == "reference":
        return autodiff.named(call.plain(call.reference, *arrays), op.checkpoint_names)
    if chosen == "xla" and not op.opaque:
        return call.plain(functools.partial(call.xla_forward, _guess(arrays)), *arrays)
    # Resharded where JAX can see it, an operand gets a gradient with its own sharding.
    arrays = sharding.resharded(call.signature(arrays), arrays)
    on_gpu = chosen == "pallas"
    if (saving := op.saving) is None:
        return call.differentiable(on_gpu)(*arrays)
    saves = dataclasses.replace(call, options={**options, **saving.options})

    def by_saving(*arrays: Array) -> Sequence[Array]:
        saved = saves.differentiable(on_gpu)(*arrays)
        return _with_known(functools.partial(saving.outputs, saved), call.named(arrays))

    function = with_current_settings(functools.partial(call.forward, on_gpu))
    return autodiff.differentiated_as(function, with_current_settings(by_saving))(*arrays)


@dataclasses.dataclass(frozen=True)
class _Call:
    """One call of an op. Its methods take the operands that are present, in order."""

    op: Op
    name: str
    operands: tuple[str, ...]
    options: Mapping[str, Any]
    asked: Implementation | None
    gpu: Gpu | str

    def choose(self, arrays: Sequence[Array]) -> Implementation:
        """Returns the first implementation that takes the call, and tells `explain` why."""
        preferred = preferred_implementation()
        first = self.asked or preferred or "pallas"
        passed_over: dict[str, str] = {}
        for name in IMPLEMENTATIONS:
            if IMPLEMENTATIONS.index(name) < IMPLEMENTATIONS.index(first):
                reason: str | None = f"{first!r} was asked for"
            else:
                insisted = name == self.asked or name == preferred == "pallas"
                reason = self._objection(name, arrays, insisted)
            if reason is None:
                record(self.name, name, passed_over)
                return name
            passed_over[name] = reason
        raise ValueError(f"no implementation can take this call of {self.name}: {passed_over}")

    def _objection(
        self, name: str, arrays: Sequence[Array], insisted: bool, wanted: Sequence[str] = ()
    ) -> str | None:
        """Returns why `name` does not take this pass; raises instead if it was named and must."""
        if name == "pallas" and isinstance(self.gpu, str):
            return self._unless_named(name, self.gpu)
        module = self._module(name)
        if name == "xla" and module is None:
            return "the formula is as fast"
        known = _parameters(self.op.reference if name == "reference" else module.Call)
        if unknown := sorted(self.named(arrays).keys() - known - self.op.hints):
            return self._unless_named(name, f"it does not know the option {unknown[0]!r}")
        if name == "reference":
            return None
        reason = self._symbolic_reason(arrays) if self.op.opaque else None
        for predicate in (
            ["unsupported_reason"] if insisted else ["unsupported_reason", "slower_reason"]
        ):
            if reason is None and hasattr(module, predicate):
                reason = getattr(module, predicate)(
                    self._bind(module, arrays, _guess(arrays), wanted)
                )
        return self._unless_named(name, reason) if reason and name == "pallas" else reason

    def _unless_named(self, name: str, reason: str) -> str:
        if name == self.asked:
            raise ValueError(
                f"implementation={name!r} cannot take this call of {self.name}: {reason}; "
                "pass implementation=None for the first that can"
            )
        return reason

    def _symbolic_reason(self, arrays: Sequence[Array]) -> str | None:
        labels = symbolic.symbolic_axes(self.signature(arrays), arrays)
        if self.op.broadcasts and self.op.loops_over_batch:
            labels = {a: n for a, n in labels.items() if not str(a).startswith("batch")}
        return "tiles cannot be chosen for a symbolic shape" if labels else None

    def _module(self, name: str) -> Any:
        return importlib.import_module(str(self.op.pallas)) if name == "pallas" else self.op.xla

    def named(self, arrays: Sequence[Array]) -> dict[str, Any]:
        named: dict[str, Any] = {}
        for key, x in zip(self.operands, arrays, strict=True):
            name, is_member, _ = key.partition(".")
            named[name] = (*named.get(name, ()), x) if is_member else x
        return {**named, **self.options}

    def _bind(
        self, module: Any, arrays: Sequence[Array], target: Target, wanted: Sequence[str] = ()
    ) -> Any:
        """Returns the `Call` of an implementation's module."""
        named = self.named(arrays)
        essential = {key: x for key, x in named.items() if key not in self.op.hints}
        offered = named | target._asdict() | {"wanted": frozenset(wanted)}
        offered |= {} if isinstance(self.gpu, str) else self.gpu._asdict()
        return module.Call(**_known(module.Call, offered) | essential)

    def signature(self, arrays: Sequence[Array]) -> sharding.Signature:
        by_name, results = _with_known(self.op.layout, self.named(arrays))
        inputs = tuple(
            sharding.visible_labels(by_name[key], x.shape)
            for key, x in zip(self.operands, arrays, strict=True)
        )
        known = {label for labels in inputs for label in labels}
        results = tuple(tuple(a if a in known else None for a in labels) for labels in results)
        return sharding.Signature(inputs, results, self.op.join)

    def reference(self, *arrays: Array) -> Sequence[Array]:
        return _with_known(self.op.reference, self.named(arrays))

    def xla_forward(self, target: Target, *arrays: Array) -> Sequence[Array]:
        """Runs the lowering. It may refuse only now, for the target or for what `vmap` added."""
        xla = self.op.xla
        call = self._bind(xla, arrays, target)
        refused = hasattr(xla, "unsupported_reason") and xla.unsupported_reason(call)
        return self.reference(*arrays) if refused else xla.forward(call)

    def plain(self, function: autodiff.Function, *arrays: Array) -> Sequence[Array]:
        return sharding.with_inferred_shardings(function, self.signature(arrays), arrays)

    def differentiable_forward(self, *arrays: Array) -> Sequence[Array]:
        xla = self.op.xla
        if not hasattr(xla, "differentiable_forward"):
            return self.plain(self.reference, *arrays)

        def function(*xs: Array) -> Sequence[Array]:
            return xla.differentiable_forward(self._bind(xla, xs, Target(on_cpu=False)))

        if self.op.broadcasts:
            return self.plain(symbolic.one_at_a_time(function, self.signature(arrays)), *arrays)
        return self.plain(function, *arrays)

    def differentiable(self, on_gpu: bool) -> autodiff.Function:
        backward = with_current_settings(functools.partial(self._backward, on_gpu))
        return autodiff.differentiable(
            with_current_settings(functools.partial(self.forward, on_gpu)),
            backward if hasattr(self.op.xla, "backward") else None,
            with_current_settings(self.differentiable_forward),
            self.op.checkpoint_names,
        )

    def _runs_kernel(self, on_gpu: bool, target: Target) -> bool:
        # A call that is traced for a GPU may still be placed on the CPU.
        return on_gpu and isinstance(self.gpu, Gpu) and (self.gpu.interpret or not target.on_cpu)

    def forward(self, on_gpu: bool, *arrays: Array) -> Sequence[Array]:
        def function(target: Target, *xs: Array) -> Sequence[Array]:
            if not self._runs_kernel(on_gpu, target):
                return self.xla_forward(target, *xs)
            pallas = self._module("pallas")
            return pallas.forward(self._bind(pallas, xs, target))

        call = OpaqueCall(self.name, function, self.differentiable_forward, self.signature(arrays))
        return self._launch(call, on_gpu, range(1, len(arrays)), arrays)

    def _backward(
        self,
        on_gpu: bool,
        operands: Any,
        outputs: Sequence[Array],
        cotangents: autodiff.Operands,
        flags: tuple[bool, ...],
    ) -> Sequence[Array]:
        name = f"{self.name}_backward"
        wanted = [key for key, flag in zip(self.operands, flags, strict=True) if flag]
        on_gpu = on_gpu and hasattr(self._module("pallas"), "backward")
        if on_gpu and (reason := self._objection("pallas", operands, True, wanted)):
            on_gpu = False
            record(name, "xla", {"pallas": reason})
        arrays, tree = jax.tree.flatten((operands, tuple(outputs), cotangents))

        def function(target: Target, *xs: Array) -> Sequence[Array]:
            operands, *rest = jax.tree.unflatten(tree, xs)
            module = self._module("pallas" if self._runs_kernel(on_gpu, target) else "xla")
            gradients = module.backward(self._bind(module, operands, target, wanted), *rest)
            return [gradients[key] for key in wanted]

        def differentiable_forward(*xs: Array) -> Sequence[Array]:
            operands, outputs, cotangents = jax.tree.unflatten(tree, xs)
            return autodiff.backward_of(self.differentiable_forward)(
                operands, outputs, cotangents, flags
            )

        inputs, results, _ = self.signature(operands)
        given = tuple(a for a, c in zip(results, cotangents, strict=True) if c is not None)
        of_gradients = tuple(a for a, flag in zip(inputs, flags, strict=True) if flag)
        signature = sharding.Signature(inputs + results + given, of_gradients)
        # Under `vmap` each example has its own gradient, even for an operand that they share.
        shared = [i for i in range(1, len(flags)) if not flags[i]]
        return self._launch(
            OpaqueCall(name, function, differentiable_forward, signature), on_gpu, shared, arrays
        )

    def _launch(
        self, call: OpaqueCall, on_gpu: bool, shared: Sequence[int], arrays: Sequence[Array]
    ) -> Sequence[Array]:
        call = dataclasses.replace(
            call,
            function=with_current_settings(call.function),
            differentiable_forward=with_current_settings(call.differentiable_forward),
            broadcasts=frozenset(shared) if self.op.broadcasts else None,
            has_kernel=on_gpu,
            loops_over_batch=self.op.loops_over_batch,
            outlined=self.op.outlined,
        )
        return call_opaque(call, arrays)


def _guess(arrays: Sequence[Array]) -> Target:
    """Returns the target as far as tracing shows it."""
    return Target(default_device().platform == "cpu", partitioned=on_auto_mesh(arrays))


def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _known(function: Callable[..., Any], named: Mapping[str, Any]) -> dict[str, Any]:
    return {key: named[key] for key in _parameters(function) & named.keys()}


def _with_known(function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
    return function(**_known(function, named))
