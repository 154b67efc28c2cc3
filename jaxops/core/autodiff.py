"""Gives an op a hand-written backward pass, and keeps forward mode and higher orders.

`jax.custom_vjp` would lose forward mode. Here the op has a rule whose tangent is one linear
primitive. Evaluating that primitive differentiates `differentiable_forward`, the op in plain JAX.
Transposing it runs the backward pass, whose own derivative comes from `differentiable_forward` too.
So first-order reverse mode uses only the hand-written passes, and everything else the plain one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxops.core.derivative_rule import with_rule

# An op's operands. None stands for an optional one that is absent.
Operands: TypeAlias = tuple[Array | None, ...]
Function: TypeAlias = Callable[..., Sequence[Array]]
# (operands, outputs, cotangents, wanted) -> the gradients of the wanted operands, in order.
# The cotangent of an output that nothing depends on is None.
Backward: TypeAlias = Callable[
    [Operands, Sequence[Array], Operands, tuple[bool, ...]], Sequence[Array]
]


def differentiable(
    forward: Function,
    backward: Backward | None,
    differentiable_forward: Function,
    names: Sequence[str] = (),
    batch_axes: Sequence[int | None] | None = None,
) -> Function:
    """Joins an opaque forward and backward pass into a function that every transformation takes.

    Args:
        forward: maps the operands to the outputs. JAX never differentiates it.
        backward: the backward pass, or None to derive it from `differentiable_forward`.
        differentiable_forward: computes the same as `forward`, in plain JAX.
        names: what a policy of `jax.checkpoint` calls the first outputs.
        batch_axes: for each operand and then each output, its axis of independent examples, which
            may have any size; None for an operand that they share. `vmap` merges its own axis into
            that one, so a shared operand gets one gradient, and not one for each example.

    None of them may close over a traced value.
    """

    def op(*operands: Array | None) -> Sequence[Array]:
        arrays, tree = jax.tree.flatten(operands)

        def rule(arrays: Sequence[Array], outputs: Sequence[Array], tangents: Any) -> Any:
            operands, outputs = jax.tree.unflatten(tree, arrays), tuple(outputs)
            wanted = tuple(t is not None for t in jax.tree.unflatten(tree, tangents))
            smooth = [jnp.issubdtype(y.dtype, jnp.inexact) for y in outputs]
            known, both = jax.tree.flatten((operands, outputs))
            passes, live = (
                _Passes(backward, differentiable_forward, both, wanted, smooth),
                jax.tree.leaves(tangents),
            )
            if backward is None:
                return _put([None] * len(outputs), smooth, passes.push(known, live))
            axes = None
            if batch_axes is not None:
                moving = [t is not None for t in tangents]
                axes = (*batch_axes, *_pick(batch_axes[: len(arrays)], moving))
            d_outputs = _tangent_p.bind(
                *known,
                *live,
                push=passes.push,
                pull=passes.pull,
                num_known=len(known),
                like=tuple(_pick(range(len(arrays), len(known)), smooth)),
                batch_axes=axes,
            )
            return _put([None] * len(outputs), smooth, d_outputs)

        return with_rule(
            lambda *xs: named(forward(*jax.tree.unflatten(tree, xs)), names), rule, arrays
        )

    return op


def differentiated_as(function: Function, substitute: Function) -> Function:
    """Returns `function`, but differentiates `substitute` in its place."""
    op: Any = jax.custom_jvp(lambda *operands: tuple(function(*operands)))

    @functools.partial(op.defjvp, symbolic_zeros=True)
    def _(operands: Operands, tangents: Sequence[Any]) -> tuple[Any, Any]:
        return _jvp_of_nonzero(lambda *xs: tuple(substitute(*xs)), operands, tangents)

    return op


def named(outputs: Sequence[Array], names: Sequence[str]) -> tuple[Array, ...]:
    """Gives the first outputs a name that a policy of `jax.checkpoint` can save them by."""
    return (*map(checkpoint_name, outputs, names), *outputs[len(names) :])


def backward_of(differentiable_forward: Function) -> Backward:
    """Returns the backward pass that JAX derives from `differentiable_forward`."""

    def backward(
        operands: Operands, _: Sequence[Array], cotangents: Operands, wanted: tuple[bool, ...]
    ) -> Sequence[Array]:
        used = [c is not None for c in cotangents]
        function, live = _restricted(differentiable_forward, operands, wanted, used)
        return jax.vjp(function, *live)[1](_pick(cotangents, used))

    return backward


def _restricted(
    function: Function, operands: Operands, wanted: Sequence[bool], kept: Sequence[bool]
) -> tuple[Function, list[Array]]:
    """Returns `function` from its wanted operands to its kept outputs, and those operands."""

    def of_wanted(*live: Array) -> list[Array]:
        return _pick(function(*_put(operands, wanted, live)), kept)

    return of_wanted, _pick(operands, wanted)


def _pick(items: Sequence[Any], flags: Sequence[bool]) -> list[Any]:
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def _put(items: Sequence[Any], flags: Sequence[bool], new: Sequence[Any]) -> tuple[Any, ...]:
    """Undoes `_pick`: returns `items` with the flagged ones replaced by `new`, in order."""
    replacements = iter(new)
    return tuple(next(replacements) if f else item for item, f in zip(items, flags, strict=True))


class _Passes:
    """One call's linear map and its transpose, on the leaves of its operands and outputs."""

    def __init__(
        self,
        backward: Backward | None,
        differentiable_forward: Function,
        tree: Any,
        wanted: tuple[bool, ...],
        smooth: Sequence[bool],
    ) -> None:
        self.backward, self.differentiable_forward, self.tree = (
            backward,
            differentiable_forward,
            tree,
        )
        self.wanted, self.smooth = wanted, smooth

    def push(self, known: Sequence[Array], tangents: Sequence[Array]) -> list[Array]:
        operands, _ = self.tree.unflatten(known)
        return jax.jvp(
            *_restricted(self.differentiable_forward, operands, self.wanted, self.smooth),
            list(tangents),
        )[1]

    def pull(self, known: Sequence[Array], cotangents: Operands) -> list[Array]:
        arrays, tree = jax.tree.flatten((known, cotangents))

        def run(backward: Any, *arrays: Array) -> list[Array]:
            known, cotangents = jax.tree.unflatten(tree, arrays)
            operands, outputs = self.tree.unflatten(known)
            cotangents = _put([None] * len(outputs), self.smooth, cotangents)
            return list(backward(operands, outputs, cotangents, self.wanted))

        def rule(arrays: Sequence[Array], _: Any, tangents: Any) -> Any:
            derived = functools.partial(run, backward_of(self.differentiable_forward))
            return jvp_of_nonzero(derived, arrays, tangents)

        return list(with_rule(functools.partial(run, self.backward), rule, arrays))


def jvp_of_nonzero(function: Callable[..., Any], primals: Any, tangents: Any) -> Any:
    """Returns the tangent of `function`, treating arguments with a zero tangent as constants."""
    return _jvp_of_nonzero(function, primals, tangents)[1]


def _jvp_of_nonzero(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    moving = [not (t is None or isinstance(t, SymbolicZero | ad.Zero)) for t in tangents]
    live, d_live = _pick(primals, moving), _pick(tangents, moving)
    return jax.jvp(lambda *xs: function(*_put(primals, moving, xs)), live, d_live)


# Its operands are `num_known` values, then the tangents in which it is linear. Its results have
# the types of the known values at the positions `like`. `batch_axes` has an entry for each operand.
_tangent_p = Primitive("jaxops_tangent")
_tangent_p.multiple_results = True


def _evaluate(*operands: Array, push: Any, num_known: int, **_: Any) -> list[Array]:
    return push(operands[:num_known], operands[num_known:])


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    evaluate = functools.partial(_evaluate, **params)
    d_results = jvp_of_nonzero(evaluate, tuple(operands), tuple(tangents))
    return _tangent_p.bind(*operands, **params), d_results


def _transpose(
    cotangents: Sequence[Any], *operands: Any, pull: Any, num_known: int, **_: Any
) -> list[Array | None]:
    given = tuple(None if isinstance(c, ad.Zero) else c for c in cotangents)
    if all(c is None for c in given):
        return [None] * len(operands)
    gradients = pull(operands[:num_known], given)
    linear = map(ad.is_undefined_primal, operands[num_known:])
    d_tangents = (g if flag else None for g, flag in zip(gradients, linear, strict=True))
    return [*[None] * num_known, *d_tangents]


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    push: Any,
    pull: Any,
    num_known: int,
    like: tuple[int, ...],
    batch_axes: tuple[int | None, ...] | None,
) -> tuple[Sequence[Array], list[int]]:
    if batch_axes is not None and _should_merge(operands, axes, batch_axes, num_known):
        moved = jax.vmap(lambda *xs: xs, tuple(axes), batch_axes)(*operands)
        merged = (
            x if a is None else lax.collapse(x, a, a + 2)
            for x, a in zip(moved, batch_axes, strict=True)
        )
        results = _tangent_p.bind(
            *merged, push=push, pull=pull, num_known=num_known, like=like, batch_axes=batch_axes
        )
        split = [y.reshape(moved[i].shape) for y, i in zip(results, like, strict=True)]
        return split, [batch_axes[i] or 0 for i in like]
    # A broadcast tangent transposes to the sum that a shared operand needs.
    in_front = [i >= num_known or i in like for i in range(len(operands))]
    moved = jax.vmap(lambda *xs: _pick(xs, in_front), tuple(axes))(*operands)
    known_axes = _put(axes, in_front, [0] * len(moved))[:num_known]
    results = _tangent_p.bind(
        *_put(operands, in_front, moved),
        push=jax.vmap(push, (known_axes, 0)),
        pull=jax.vmap(pull, (known_axes, 0)),
        num_known=num_known,
        like=like,
        batch_axes=None,
    )
    return results, [0] * len(results)


def _should_merge(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    batch_axes: Sequence[int | None],
    num_known: int,
) -> bool:
    """Tells whether a shared operand has a tangent, and `vmap` maps the examples alone."""
    for x, mapped, own in zip(operands, axes, batch_axes, strict=True):
        if own is None and mapped is not None:
            return False
        if own is not None:
            spec = jax.typeof(x).sharding.spec
            if spec[own + (mapped is not None and mapped <= own)] is not None:
                return False  # An Explicit mesh cannot split the inner one of two merged axes.
    return None in batch_axes[num_known:]


_tangent_p.def_impl(_evaluate)
_tangent_p.def_abstract_eval(lambda *avals, like, **_: [avals[i] for i in like])
mlir.register_lowering(_tangent_p, mlir.lower_fun(_evaluate))
ad.primitive_jvps[_tangent_p] = _jvp
ad.primitive_transposes[_tangent_p] = _transpose
batching.primitive_batchers[_tangent_p] = _batch
