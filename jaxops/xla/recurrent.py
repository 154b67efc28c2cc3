"""The LSTM and GRU as a scan, with the large matmuls of both passes outside it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.autodiff import Operands
from jaxops.core.backends import Passes
from jaxops.numerics.moments import masked
from jaxops.numerics.recurrent import Arrays, Layer, Stage, describe, split


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Layer):
    """A layer, and its target."""

    on_cpu: bool


def unsupported_reason(call: Call) -> str | None:
    """Returns why there is no loop to tune, or None."""
    return "an axis is empty" if call.x.shape[1] == 0 or call.h.size == 0 else None


def forward(call: Call) -> list[Array]:
    """Returns the hidden states and the last state, then if `saving` what `backward` needs."""
    cell, (stages, vectors) = describe(call.cell, call.activations), call.arranged()

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        inputs, valid = now
        gates: Arrays = ()
        for own, (_, weight_h, bias) in zip(inputs, stages, strict=True):
            fed = cell.feed(split(gates, call.size), state[0])
            terms = own, None if weight_h is None else fed @ weight_h
            # XLA:CPU would fuse the addition into the matmul, which makes both slower.
            gates += (
                _sum_present(lax.optimization_barrier(terms) if call.on_cpu else terms, bias),
            )
        new = cell.update(split(gates, call.size), state, vectors)
        if call.projection is not None:
            new = (new[0] @ call.projection, *new[1:])
        saved = (*state, *gates) if call.saving else ()
        return _select(valid, new, state), (masked(new[0], valid), *saved)

    x = call.x.swapaxes(0, 1)
    inputs = [None if s.weight_x is None else x @ s.weight_x for s in stages]
    last, (hidden, *saved) = lax.scan(
        step, call.state, (inputs, _flags(call)), reverse=call.reverse
    )
    return [hidden.swapaxes(0, 1), *last, *saved]


def backward(call: Call, outputs: Sequence[Array], cotangents: Operands) -> dict[str, Any]:
    """Returns the gradient of every operand. The loop finds only those of the states and gates."""
    cell, (stages, vectors) = describe(call.cell, call.activations), call.arranged()
    states, gates = call.saved(outputs)
    d_hidden, *d_last = call.filled(outputs, cotangents)

    def step(carry: tuple[Arrays, Arrays], now: Any) -> tuple[Any, Any]:
        (d_state, d_vectors), (state, gates, d_hidden, valid) = carry, now
        d_new = tuple(masked(d, valid) for d in (d_state[0] + d_hidden, *d_state[1:]))
        new, pull = jax.vjp(cell.update, split(gates, call.size), state, vectors)
        projected = None
        if call.projection is not None:
            projected, d_new = (new[0], d_new[0]), (d_new[0] @ call.projection.T, *d_new[1:])
        d_blocks, d_old, d_more = pull(d_new)

        d_gates: Arrays = ()
        for i, (_, weight, _) in reversed(list(enumerate(stages))):
            earlier = split(gates[:i], call.size)
            d_blocks, own = d_blocks[: len(earlier)], d_blocks[len(earlier) :]
            d_gates = (jnp.concatenate(own, axis=1), *d_gates)
            if weight is not None:
                d_earlier, d_h = jax.vjp(cell.feed, earlier, state[0])[1](d_gates[0] @ weight.T)
                d_blocks, d_old = _add(d_blocks, d_earlier), (d_old[0] + d_h, *d_old[1:])
        return (_select(valid, d_old, d_state), _add(d_vectors, d_more)), (d_gates, projected)

    first = tuple(d_last), tuple(map(jnp.zeros_like, vectors))
    steps = states, gates, d_hidden.swapaxes(0, 1), _flags(call)
    (d_state, d_vectors), (d_gates, projected) = lax.scan(
        step, first, steps, reverse=not call.reverse
    )

    summed = functools.partial(jnp.einsum, "tbi,tbo->io")
    d_stages, d_inputs = [], []
    for i, ((weight_x, weight_h, bias), d) in enumerate(zip(stages, d_gates, strict=True)):
        fed = cell.feed(split(gates[:i], call.size), states[0])
        d_inputs.append(None if weight_x is None else d @ weight_x.T)
        d_stages.append(
            Stage(
                None if weight_x is None else summed(call.x.swapaxes(0, 1), d),
                None if weight_h is None else summed(fed, d),
                None if bias is None else d.sum((0, 1)),
            )
        )
    return {
        "x": _sum_present(d_inputs).swapaxes(0, 1),
        "projection": projected and summed(*projected),
        **dict(zip("hc", d_state, strict=False)),
        **call.weight_gradients(d_stages, d_vectors),
    }


def _flags(call: Call) -> Array | None:
    return None if call.valid is None else call.valid.T[:, :, None]


def _sum_present(*terms: Any) -> Array:
    return functools.reduce(jnp.add, jax.tree.leaves(terms))


def _select(valid: Array | None, a: Arrays, b: Arrays) -> Arrays:
    return tuple(masked(x, valid, y) for x, y in zip(a, b, strict=True))


def _add(a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, a, b)


PASSES = Passes(Call, forward, backward, unsupported_reason, differentiable_forward=forward)
