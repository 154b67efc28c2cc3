"""Chooses an op's implementation, and runs it under the autodiff and sharding mechanisms.

Every implementation of an op takes the same canonical operands, positionally, with None for an
absent one, and the same static options, by keyword. It returns the same tuple of outputs.

A kernel, which JAX does not look into, has up to three functions:

    forward(*operands, **options) -> outputs
    backward(operands, outputs, cotangents, *, wanted, **options) -> gradients
    refusal(*operands, wanted, **options) -> the reason why it cannot take the call, or None

`wanted` flags the operands whose gradient is needed: all false for a forward pass. `backward`
returns an entry for each operand, None allowed where it is not wanted, summed to the operand's
shape. An unused output's cotangent is None. Only Pallas kernels may refuse. An XLA kernel also
gets the keyword `on_cpu`; a Pallas one gets `capability` and `interpret`. An op with a Pallas
`backward` has an XLA one too, which must accept the outputs of either forward pass.
"""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from jaxops.core import sharding
from jaxops.core.arguments import has_symbolic_shape
from jaxops.core.autodiff import Function, Operands, backward_of, differentiable
from jaxops.core.device import target_gpu
from jaxops.core.explain import record
from jaxops.core.kernel_call import KernelCall, call_kernel
from jaxops.core.preference import Implementation, check_implementation, preferred_implementation
from jaxops.core.tracing import with_current_settings


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A hand-scheduled XLA lowering. Without `backward`, JAX differentiates the op's twin.

    `needs_saving` tells, from the operands and options, whether `backward` needs `Op.saving`.
    """

    forward: Function
    backward: Callable[..., Operands] | None = None
    needs_saving: Callable[..., bool] = lambda *_, **__: True


@dataclasses.dataclass(frozen=True)
class Op:
    """The implementations of one op.

    Attributes:
        reference: the obvious formula.
        xla: a kernel, or a plain function that JAX may differentiate and shard as it stands.
        signature: labels the axes of the operands and outputs, given the operands and options.
            An absent operand's entry is ignored.
        pallas: the name of the module that holds the Pallas kernel. It is imported on a GPU only.
        twin: what JAX differentiates where a kernel's backward pass does not serve: forward mode
            and higher orders. The reference by default.
        broadcasts: whether all operands share leading batch axes, on which all but the first
            may have size 1. `vmap` then adds a batch axis and leaves the kernel as it is.
        saving: options that are set for a forward pass that a backward pass may follow.
        why_no_pallas: what `explain` says where `pallas` is None.
    """

    reference: Function
    xla: Kernel | Function
    signature: Callable[..., sharding.Signature]
    pallas: str | None = None
    twin: Function | None = None
    broadcasts: bool = False
    saving: Mapping[str, Any] | None = None
    why_no_pallas: str = "this op has no Pallas kernel"

    def without_kernels(self, reason: str) -> "Op":
        """Returns the op for a call that only the formula should take, and why."""
        return dataclasses.replace(self, xla=self.reference, pallas=None, why_no_pallas=reason)


def run(
    op: Op, name: str, operands: Operands, implementation: Implementation | None, **options: Any
) -> Sequence[Array]:
    """Runs `op`, known to the user as `name`, and returns its outputs."""
    check_implementation(implementation)
    if any(map(has_symbolic_shape, jax.tree.leaves(operands))):
        op = op.without_kernels("tiles cannot be chosen for a symbolic shape")
    call = _Call(op, name, options, named=implementation is not None)
    operands = sharding.vary_like(tuple(operands))
    chosen = implementation or preferred_implementation() or "pallas"
    passed_over = {}
    if chosen == "pallas" and (reason := call.refusal(operands, (False,) * len(operands))):
        chosen, passed_over = "xla", {"pallas": reason}
    elif chosen != "pallas":
        earlier = ["pallas"] if chosen == "xla" else ["pallas", "xla"]
        passed_over = dict.fromkeys(earlier, f"{chosen!r} was asked for")
    record(name, chosen, passed_over)

    if chosen == "reference":
        return call.plain(op.reference, *operands)
    if chosen == "xla" and not isinstance(op.xla, Kernel):
        return call.plain(op.xla, *operands)
    # Resharded where JAX can see it, an operand gets a gradient with its own sharding.
    arrays, tree = jax.tree.flatten(operands)
    operands = jax.tree.unflatten(tree, sharding.resharded(call.signature(operands), arrays))
    on_gpu = chosen == "pallas"
    has_backward = getattr(op.xla, "backward", None) or (
        on_gpu and hasattr(call.pallas, "backward")
    )
    saves = on_gpu or (isinstance(op.xla, Kernel) and op.xla.needs_saving(*operands, **options))
    return differentiable(
        with_current_settings(functools.partial(call.forward, on_gpu)),
        with_current_settings(functools.partial(call.backward, on_gpu)) if has_backward else None,
        with_current_settings(call.twin),
        with_current_settings(functools.partial(call.forward, on_gpu, **op.saving))
        if op.saving and saves
        else None,
    )(*operands)


class _Call:
    """One call of an op: binds its options, and turns each pass into a `KernelCall`."""

    def __init__(self, op: Op, name: str, options: Mapping[str, Any], named: bool) -> None:
        self.op, self.name, self.options, self.named = op, name, options, named
        self.gpu = target_gpu() if op.pallas else op.why_no_pallas

    @property
    def pallas(self) -> Any:
        return importlib.import_module(str(self.op.pallas))

    def refusal(self, operands: Operands, wanted: tuple[bool, ...]) -> str | None:
        """Returns why Pallas cannot take this pass; raises instead if the user named it."""
        if isinstance(self.gpu, str):
            reason: str | None = self.gpu
        else:
            reason = self._pallas_pass("refusal")(*operands, wanted=wanted)
        if reason and self.named:
            raise ValueError(
                f"implementation='pallas' cannot take this call of {self.name}: {reason}; "
                "pass implementation=None to fall back to XLA"
            )
        return reason

    def plain(self, function: Function, *operands: Array | None) -> Sequence[Array]:
        arrays, tree = jax.tree.flatten(operands)
        return sharding.with_inferred_shardings(
            lambda *xs: function(*jax.tree.unflatten(tree, xs), **self.options),
            self.signature(operands),
            arrays,
        )

    def twin(self, *operands: Array | None) -> Sequence[Array]:
        return self.plain(self.op.twin or self.op.reference, *operands)

    def forward(self, on_gpu: bool, *operands: Array | None, **overrides: Any) -> Sequence[Array]:
        arrays, tree = jax.tree.flatten(operands)

        def function(on_cpu: bool, *xs: Array) -> Sequence[Array]:
            return self._pass("forward", on_gpu, on_cpu)(*jax.tree.unflatten(tree, xs), **overrides)

        def twin(*xs: Array) -> Sequence[Array]:
            return self.twin(*jax.tree.unflatten(tree, xs))

        broadcasts = range(1, len(arrays))
        return self._launch(self.name, function, twin, self.signature(operands), broadcasts, arrays)

    def backward(
        self,
        on_gpu: bool,
        operands: Operands,
        outputs: Sequence[Array],
        cotangents: Operands,
        wanted: tuple[bool, ...],
    ) -> Sequence[Array]:
        name = f"{self.name}_backward"
        on_gpu = on_gpu and hasattr(self.pallas, "backward")
        if on_gpu and (reason := self.refusal(operands, wanted)):
            on_gpu = False
            record(name, "xla", {"pallas": reason})
        arrays, tree = jax.tree.flatten((operands, tuple(outputs), cotangents))

        def function(on_cpu: bool, *xs: Array) -> Sequence[Array]:
            gradients = self._pass("backward", on_gpu, on_cpu)(
                *jax.tree.unflatten(tree, xs), wanted=wanted
            )
            return [g for g, flag in zip(gradients, wanted, strict=True) if flag]

        def twin(*xs: Array) -> Sequence[Array]:
            operands, outputs, cotangents = jax.tree.unflatten(tree, xs)
            return backward_of(self.twin)(operands, outputs, cotangents, wanted)

        inputs, results = self.signature(operands)
        live = [flag for flag, x in zip(wanted, operands, strict=True) if x is not None]
        given = tuple(
            labels for labels, c in zip(results, cotangents, strict=True) if c is not None
        )
        signature = sharding.Signature(
            inputs + results + given,
            tuple(labels for labels, flag in zip(inputs, live, strict=True) if flag),
        )
        # Under `vmap` each example has its own gradient, even for an operand that they share.
        broadcasts = [i for i in range(1, len(live)) if not live[i]]
        return self._launch(name, function, twin, signature, broadcasts, arrays)

    def _pass(self, which: str, on_gpu: bool, on_cpu: bool) -> Callable[..., Any]:
        # A call that is traced for a GPU may still be placed on the CPU.
        if on_gpu and not isinstance(self.gpu, str) and (self.gpu.interpret or not on_cpu):
            return self._pallas_pass(which)
        if isinstance(self.op.xla, Kernel):
            return functools.partial(getattr(self.op.xla, which), on_cpu=on_cpu, **self.options)
        return functools.partial(self.op.xla, **self.options)

    def _pallas_pass(self, which: str) -> Callable[..., Any]:
        assert not isinstance(self.gpu, str)
        return functools.partial(getattr(self.pallas, which), **self.gpu._asdict(), **self.options)

    def signature(self, operands: Operands) -> sharding.Signature:
        """Returns the op's signature for the operands that are present."""
        inputs, results = self.op.signature(*operands, **self.options)
        inputs = tuple(
            sharding.visible_labels(labels, x.shape)
            for labels, x in zip(inputs, operands, strict=True)
            if x is not None
        )
        known = {label for labels in inputs for label in labels}
        results = tuple(tuple(a if a in known else None for a in labels) for labels in results)
        return sharding.Signature(inputs, results)

    def _launch(
        self,
        name: str,
        function: Function,
        twin: Function,
        signature: sharding.Signature,
        broadcasts: Sequence[int],
        arrays: Sequence[Array],
    ) -> Sequence[Array]:
        shared = frozenset(broadcasts) if self.op.broadcasts else None
        return call_kernel(
            KernelCall(
                name,
                with_current_settings(function),
                with_current_settings(twin),
                signature,
                shared,
            ),
            arrays,
        )
