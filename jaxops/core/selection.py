"""Chooses the back end for one call of an op: once when tracing, and again when lowering."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax import Array

from jaxops.core import sharding, symbolic
from jaxops.core.backends import BACKENDS, Backend, Implementation, Passes, Target
from jaxops.core.device import default_platform
from jaxops.core.op import Op
from jaxops.core.partitioning import on_auto_mesh
from jaxops.core.preference import preferred_implementation


@dataclasses.dataclass(frozen=True)
class Request:
    """One call of an op. Its methods take the operands that are present, in order.

    Attributes:
        asked: the implementation that the call names, which must run.
        machines: what each back end's probe gave. A context that it read may end before lowering.
        excluded: the back ends that tracing has ruled out, each with its reason.
        wanted: the operands whose gradient is needed, if this is the backward pass.
    """

    op: Op
    name: str
    operands: tuple[str, ...]
    options: Mapping[str, Any]
    asked: Implementation | None
    machines: Mapping[str, Mapping[str, Any]] = dataclasses.field(default_factory=dict)
    excluded: Mapping[str, str] = dataclasses.field(default_factory=dict)
    wanted: tuple[str, ...] = ()

    def named(self, arrays: Sequence[Array]) -> dict[str, Any]:
        """Returns the operands and options by name."""
        named: dict[str, Any] = {}
        for key, x in zip(self.operands, arrays, strict=True):
            name, is_member, _ = key.partition(".")
            named[name] = (*named.get(name, ()), x) if is_member else x
        return {**named, **self.options}

    def signature(self, arrays: Sequence[Array]) -> sharding.Signature:
        by_name, results = call_with_known(self.op.layout, self.named(arrays))
        inputs = tuple(
            sharding.visible_labels(by_name[key], x.shape)
            for key, x in zip(self.operands, arrays, strict=True)
        )
        known = {label for labels in inputs for label in labels}
        results = tuple(tuple(a if a in known else None for a in labels) for labels in results)
        return sharding.Signature(inputs, results, self.op.join)

    def bind(self, name: str, passes: Passes[Any], arrays: Sequence[Array], target: Target) -> Any:
        """Returns the argument of the `passes` on back end `name`."""
        named = self.named(arrays)
        essential = {key: x for key, x in named.items() if key not in self.op.hints}
        offered = {**named, **target._asdict(), **self.machines.get(name, {})}
        offered |= {"on_cpu": target.on_cpu, "wanted": frozenset(self.wanted)}
        return passes.call(**_known(passes.call, offered) | essential)


def guess_target(arrays: Sequence[Array]) -> Target:
    """Returns the target as far as tracing shows it."""
    return Target(default_platform(), partitioned=on_auto_mesh(arrays))


def narrow(request: Request, arrays: Sequence[Array]) -> Request:
    """Rules out the back ends that will not take the call, wherever it is placed."""
    preferred, order = preferred_implementation(), list(BACKENDS)
    first = request.asked or preferred or order[0]
    excluded: dict[str, str] = dict.fromkeys(
        order[: order.index(first)], f"{first!r} was asked for"
    )
    machines: dict[str, Mapping[str, Any]] = {}
    request = dataclasses.replace(request, machines=machines, excluded=excluded)
    for name in order[order.index(first) :]:
        backend = BACKENDS[name]
        present = name == "reference" or name in request.op.implementations
        if isinstance(found := backend.probe() if present else backend.absent, str):
            excluded[name] = found
            continue
        machines[name] = found
        insisted = name == request.asked or (name == preferred and backend.custom_call)
        if reason := _standing_reason(request, backend, arrays, insisted):
            excluded[name] = reason
    return request


def _standing_reason(
    request: Request, backend: Backend, arrays: Sequence[Array], insisted: bool
) -> str | None:
    op, passes = request.op, request.op.passes(backend.name)
    known = _parameters(op.reference if passes is None else passes.call)
    if unknown := sorted(request.named(arrays).keys() - known - op.hints):
        reason = f"it does not know the option {unknown[0]!r}"
        if backend.name == request.asked:
            raise _refused(request, reason)
        return reason
    if passes is None:
        return None
    labels = symbolic.symbolic_axes(request.signature(arrays), arrays) if op.opaque else {}
    loops = op.broadcasts and op.loops_over_batch
    if any(not (loops and str(label).startswith("batch")) for label in labels):
        return "tiles cannot be chosen for a symbolic shape"
    target = guess_target(arrays)
    target = target._replace(platform=backend.platform or target.platform)
    call = request.bind(backend.name, passes, arrays, target)
    if reason_here := passes.unsupported_reason(call):
        # An XLA form may refuse only the platform that was guessed, so it is asked again.
        return reason_here if backend.custom_call else None
    return None if insisted else passes.slower_reason(call) or _unproven(request, backend, call)


def _unproven(request: Request, backend: Backend, call: Any) -> str | None:
    """Asks a back end that gives a `verdict` about the call's kernels. It may run probes."""
    verdict = request.machines[backend.name].get("verdict")
    return verdict(getattr(call, "families", ())) if verdict else None


def choose(
    request: Request, arrays: Sequence[Array], target: Target, lowering: bool = True
) -> tuple[Backend, dict[str, str]]:
    """Returns the first back end that takes the pass, and why each earlier one was passed over.

    One that takes a backward pass must take its forward pass too, so the two form a pair: the
    backward pass never runs on an earlier back end than the one that saved its values.
    """
    forward = dataclasses.replace(request, wanted=())
    placement = target if lowering else Target(target.platform)  # A sharding rule may yet come.
    passed_over: dict[str, str] = {}
    for name, backend in BACKENDS.items():
        reason = request.excluded.get(name) or _misplaced(request, backend, placement)
        if reason is None and (passes := request.op.passes(name)) is not None:
            if request.wanted and passes.backward is None:
                continue
            for each in (forward, request) if request.wanted else (request,):
                reason = reason or passes.unsupported_reason(
                    each.bind(name, passes, arrays, target)
                )
        if reason is None:
            return backend, passed_over
        # A program may be lowered for several platforms, of which only one runs it.
        elsewhere = lowering and not _runs_on(request, backend, target)
        if name == request.asked and backend.custom_call and not elsewhere:
            raise _refused(request, reason)
        passed_over[name] = reason
    raise ValueError(f"no implementation can take this call of {request.name}: {passed_over}")


def kernel_for(request: Request, target: Target) -> Backend | None:
    """Returns the back end of the custom call that the pass may become, whatever its shapes."""
    for name, backend in BACKENDS.items():
        if name in request.excluded or _misplaced(request, backend, target):
            continue
        passes = request.op.passes(name)
        if passes is not None and passes.gathers and name != request.asked:
            continue
        if passes is None or passes.backward is not None or not request.wanted:
            replaceable = backend.replaceable and name != request.asked
            found = dataclasses.replace(backend, replaceable=replaceable)
            return found if backend.custom_call else None
    return None


def _runs_on(request: Request, backend: Backend, target: Target) -> bool:
    interpreted = request.machines.get(backend.name, {}).get("interpret", False)
    return interpreted or backend.platform in (None, target.platform)


def _misplaced(request: Request, backend: Backend, target: Target) -> str | None:
    if not _runs_on(request, backend, target):
        return f"it runs on the platform {backend.platform!r} only"
    if target.exported and not backend.exportable:
        return "an exported program cannot hold its kernels"
    optional = backend.replaceable and backend.name != request.asked
    if target.partitioned and backend.custom_call and optional:
        return "the compiler cannot shard its kernels in this program"
    return None


def _refused(request: Request, reason: str) -> ValueError:
    return ValueError(
        f"implementation={request.asked!r} cannot take this call of {request.name}: {reason}; "
        "pass implementation=None for the first that can"
    )


def _parameters(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _known(function: Callable[..., Any], named: Mapping[str, Any]) -> dict[str, Any]:
    return {key: named[key] for key in _parameters(function) & named.keys()}


def call_with_known(function: Callable[..., Any], named: Mapping[str, Any]) -> Any:
    """Calls `function` with those of `named` that it has a parameter for."""
    return function(**_known(function, named))
