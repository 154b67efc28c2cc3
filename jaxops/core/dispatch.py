"""Runs an op on the back end that `core.selection` chooses, with derivatives and sharding."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxops.core import autodiff, selection, sharding, symbolic
from jaxops.core.backends import Implementation, Target
from jaxops.core.explain import record
from jaxops.core.op import Op
from jaxops.core.opaque import OpaqueCall, call_opaque
from jaxops.core.selection import Request, call_with_known, choose, guess_target
from jaxops.core.tracing import with_current_settings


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
    request = selection.narrow(Request(op, name, tuple(present), options, implementation), arrays)
    chosen, passed_over = choose(request, arrays, guess_target(arrays), lowering=False)
    record(name, chosen.name, passed_over, chosen.platform)

    if chosen.name == "reference":
        outputs = _plain(request, functools.partial(_reference, request), arrays)
        return autodiff.named(outputs, op.checkpoint_names)
    if not (op.opaque or chosen.custom_call):
        return _plain(request, functools.partial(_forward, request, guess_target(arrays)), arrays)
    # Resharded where JAX can see it, an operand gets a gradient with its own sharding.
    arrays = sharding.resharded(request.signature(arrays), arrays)
    if (saving := op.saving) is None:
        return _differentiable(request, chosen.name, arrays)
    saves = dataclasses.replace(request, options={**options, **saving.options})

    def by_saving(*arrays: Array) -> Sequence[Array]:
        saved = _differentiable(saves, chosen.name, arrays)
        return call_with_known(functools.partial(saving.outputs, saved), request.named(arrays))

    function = with_current_settings(functools.partial(_call_forward, request))
    return autodiff.differentiated_as(function, with_current_settings(by_saving))(*arrays)


def _plain(request: Request, function: autodiff.Function, arrays: Any) -> Sequence[Array]:
    return sharding.with_inferred_shardings(function, request.signature(arrays), arrays)


def _reference(request: Request, *arrays: Array) -> Sequence[Array]:
    return call_with_known(request.op.reference, request.named(arrays))


def _forward(request: Request, target: Target, *arrays: Array) -> Sequence[Array]:
    name = choose(request, arrays, target)[0].name
    if (passes := request.op.passes(name)) is None:
        return _reference(request, *arrays)
    return passes.forward(request.bind(name, passes, arrays, target))


def _differentiable_forward(request: Request, *arrays: Array) -> Sequence[Array]:
    passes = request.op.passes("xla")
    if passes is None or (forward := passes.differentiable_forward) is None:
        return _plain(request, functools.partial(_reference, request), arrays)

    def function(*xs: Array) -> Sequence[Array]:
        return forward(request.bind("xla", passes, xs, Target("other")))

    if request.op.broadcasts:
        return _plain(request, symbolic.one_at_a_time(function, request.signature(arrays)), arrays)
    return _plain(request, function, arrays)


def _differentiable(request: Request, chosen: Implementation, arrays: Any) -> Sequence[Array]:
    op = request.op
    candidates = [op.passes(name) for name in op.implementations if name not in request.excluded]
    written = any(passes and passes.backward for passes in candidates)
    backward = with_current_settings(functools.partial(_call_backward, request, chosen))
    return autodiff.differentiable(
        with_current_settings(functools.partial(_call_forward, request)),
        backward if written else None,
        with_current_settings(functools.partial(_differentiable_forward, request)),
        op.checkpoint_names,
        _batch_axes(request, arrays),
    )(*arrays)


def _batch_axes(request: Request, arrays: Sequence[Array]) -> list[int | None] | None:
    """Returns each operand's and output's axis with the label "batch", if `vmap` may extend it."""
    by_name, results = call_with_known(request.op.layout, request.named(arrays))
    every = [*(by_name[key] for key in request.operands), *results]
    axes = [labels.index("batch") if "batch" in labels else None for labels in every]
    sizes = {x.shape[axis] for x, axis in zip(arrays, axes, strict=False) if axis is not None}
    return axes if len(sizes) == 1 and None not in axes[len(arrays) :] else None


def _call_forward(request: Request, *arrays: Array) -> Sequence[Array]:
    functions = (functools.partial(f, request) for f in (_forward, _differentiable_forward))
    call = _opaque(
        request, request.name, request.signature(arrays), range(1, len(arrays)), *functions
    )
    return call_opaque(call, arrays)


def _call_backward(
    forward: Request,
    chosen: Implementation,
    operands: Any,
    outputs: Sequence[Array],
    cotangents: autodiff.Operands,
    flags: tuple[bool, ...],
) -> Sequence[Array]:
    name = f"{forward.name}_backward"
    wanted = tuple(key for key, flag in zip(forward.operands, flags, strict=True) if flag)
    request = dataclasses.replace(forward, wanted=wanted)
    backend, passed_over = choose(request, operands, guess_target(operands), lowering=False)
    if chosen in passed_over:
        record(name, backend.name, passed_over, backend.platform)
        request = dataclasses.replace(
            request, excluded={**request.excluded, chosen: passed_over[chosen]}
        )
    arrays, tree = jax.tree.flatten((operands, tuple(outputs), cotangents))

    def derived(*xs: Array) -> Sequence[Array]:
        backward = autodiff.backward_of(functools.partial(_differentiable_forward, forward))
        operands, outputs, cotangents = jax.tree.unflatten(tree, xs)
        return backward(operands, outputs, cotangents, flags)

    def function(target: Target, *xs: Array) -> Sequence[Array]:
        operands, *rest = jax.tree.unflatten(tree, xs)
        passes = request.op.passes(backend := choose(request, operands, target)[0].name)
        if passes is None or passes.backward is None:
            return derived(*xs)
        gradients = passes.backward(request.bind(backend, passes, operands, target), *rest)
        return [gradients[key] for key in wanted]

    inputs, results, _ = request.signature(operands)
    given = tuple(a for a, c in zip(results, cotangents, strict=True) if c is not None)
    of_gradients = tuple(a for a, flag in zip(inputs, flags, strict=True) if flag)
    signature = sharding.Signature(inputs + results + given, of_gradients)
    # Under `vmap` each example has its own gradient, even for an operand that they share.
    shared = [i for i in range(1, len(flags)) if not flags[i]]
    return call_opaque(_opaque(request, name, signature, shared, function, derived), arrays)


def _opaque(
    request: Request,
    name: str,
    signature: sharding.Signature,
    shared: Sequence[int],
    *functions: autodiff.Function,
) -> OpaqueCall:
    function, differentiable_forward = map(with_current_settings, functions)
    return OpaqueCall(
        name,
        function,
        differentiable_forward,
        signature,
        kernel=functools.partial(selection.kernel_for, request),
        broadcasts=frozenset(shared) if request.op.broadcasts else None,
        loops_over_batch=request.op.loops_over_batch,
        outlined=request.op.outlined,
    )
