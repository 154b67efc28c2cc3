"""The backward pass of any cell."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.xla.recurrent.stages import Arrays, Stage
from jaxops.xla.recurrent.walk import Walk, select, split, sum_present


def backward(
    walk: Walk, states: Arrays, gates: Arrays, cotangents: Sequence[Array]
) -> tuple[Array, Arrays, tuple[tuple[Stage, ...], Arrays], Array | None]:
    """Returns the gradients of x, the state, the stages and vectors, and the projection.

    The loop finds only those of the states and gates.
    """
    cell, x, valid, initial, stages, vectors, reverse, _, projection = walk
    size = initial[-1].shape[1]
    transposed = [None if s.weight_h is None else walk.transposed(s.weight_h) for s in stages]

    def step(carry: tuple[Arrays, Arrays], now: Any) -> tuple[Any, Any]:
        d_state, d_vectors = carry
        state, gates, d_hidden, valid = walk.kept(now)
        d_new = (d_state[0] + d_hidden, *d_state[1:])
        if valid is not None:
            d_new = tuple(jnp.where(valid, d, 0) for d in d_new)
        new, pull = jax.vjp(cell.update, split(gates, size), state, vectors)
        projected = None if projection is None else (new[0], d_new[0])
        if projection is not None:
            d_new = (d_new[0] @ projection.T, *d_new[1:])
        d_blocks, d_old, d_more = walk.kept(pull(d_new))

        d_gates: Arrays = ()
        for i, weight in reversed(list(enumerate(transposed))):
            earlier = split(gates[:i], size)
            d_blocks, own = d_blocks[: len(earlier)], d_blocks[len(earlier) :]
            d_gates = (jnp.concatenate(own, axis=1), *d_gates)
            if weight is not None:
                d_earlier, d_h = jax.vjp(cell.feed, earlier, state[0])[1](d_gates[0] @ weight)
                d_blocks, d_old = _add(d_blocks, d_earlier), (d_old[0] + d_h, *d_old[1:])
        d_old = d_old if valid is None else select(valid, d_old, d_state)
        return (d_old, _add(d_vectors, d_more)), (d_gates, projected)

    first = tuple(cotangents[1:]), tuple(map(jnp.zeros_like, vectors))
    flags = None if valid is None else valid.T[:, :, None]
    steps = states, gates, cotangents[0].swapaxes(0, 1), flags
    (d_initial, d_vectors), by_step = walk.scan(step, first, steps, not reverse)

    def weight_gradient(fed: Array, d: Array) -> Array:
        if not walk.is_tuned:
            return jnp.einsum("tbi,tbo->io", fed, d)
        return walk.transposed(lax.collapse(fed, 0, 2)) @ lax.collapse(d, 0, 2)

    def products(x: Array, hidden: Array, gates: Arrays, d_gates: Arrays, projected: Any) -> Any:
        d_stages, d_inputs = [], []
        for i, ((weight_x, weight_h, bias), d) in enumerate(zip(stages, d_gates, strict=True)):
            fed = cell.feed(split(gates[:i], size), hidden)
            d_inputs.append(None if weight_x is None else d @ walk.transposed(weight_x))
            d_stages.append(
                Stage(
                    None if weight_x is None else weight_gradient(x, d),
                    None if weight_h is None else weight_gradient(fed, d),
                    None if bias is None else d.sum((0, 1)),
                )
            )
        return sum_present(d_inputs), (tuple(d_stages), projected and weight_gradient(*projected))

    d_x, (d_stages, d_projection) = walk.in_bulk(
        products, x.swapaxes(0, 1), states[0], gates, *by_step
    )
    return d_x.swapaxes(0, 1), d_initial, (d_stages, d_vectors), d_projection


def _add(a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, a, b)
