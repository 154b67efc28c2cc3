"""Runs any cell over time, forward and backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.xla import tuning
from jaxops.xla.recurrent.stages import Arrays, Cell, Stage

T = TypeVar("T")


class Walk(NamedTuple):
    """One layer on one batch. A step that is not `valid` gives 0 and leaves the state as it is."""

    cell: Cell
    x: Array  # [B, T, M]
    valid: Array | None  # [B, T]
    state: Arrays  # each [B, D]
    stages: tuple[Stage, ...]
    vectors: Arrays  # each [D]
    reverse: bool
    is_tuned: bool  # For a CPU that holds the whole batch.

    def kept(self, tree: T) -> T:
        """Ends a CPU's fusion, which would else redo the work in each use. A GPU's goes on."""
        return lax.optimization_barrier(tree) if self.is_tuned else tree

    def transposed(self, matrix: Array) -> Array:
        """On a CPU, transposes in memory. Folded into a product, that takes a slower path."""
        return _transposed(matrix) if self.is_tuned else matrix.T


def forward(walk: Walk) -> tuple[Any, ...]:
    """Returns the hidden states [B, T, D] and the last state, then what `backward` needs.

    That is each step's previous state and its stages' gates, [T, B, ...]. XLA drops them where
    they are not used.
    """
    return (_walk_wide if walk.is_tuned and _is_wide(walk) else _walk_narrow)(walk)


def _is_wide(walk: Walk) -> bool:
    batch, steps, _ = walk.x.shape
    gates = sum(s.weight_x.shape[1] for s in walk.stages if s.weight_x is not None)
    # A product whose minor axis ends in part of a vector is slow, unless that axis is long.
    fills_vectors = batch % tuning.LANES == 0 or batch >= 4 * tuning.LANES
    projected = batch * steps * gates * walk.x.dtype.itemsize
    return fills_vectors and projected > tuning.MOST_PROJECTED_BYTES


def _walk_narrow(walk: Walk) -> tuple[Any, ...]:
    """Projects all inputs in one product, so that a step reads the recurrent weights alone."""
    x = walk.x.swapaxes(0, 1)

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        projections, valid = now

        def gates_of(i: int, fed: Array) -> Array:
            _, weight_h, bias = walk.stages[i]
            product = None if weight_h is None else fed @ weight_h
            return _sum_present(walk.kept((projections[i], product)), bias)

        new, hidden, gates = _advance(walk, gates_of, state, walk.vectors, valid, axis=1)
        return new, (hidden, state, gates)

    projections = [None if s.weight_x is None else x @ s.weight_x for s in walk.stages]
    steps = projections, None if walk.valid is None else walk.valid.T[:, :, None]
    last, (hidden, *saved) = lax.scan(step, walk.state, steps, reverse=walk.reverse)
    return hidden.swapaxes(0, 1), last, *saved


def _walk_wide(walk: Walk) -> tuple[Any, ...]:
    """Keeps the batch in the minor axis, so that the weights are the left operand of a product.

    XLA:CPU repacks the right operand in every call, and here that is the small one.
    """
    _, x, valid, initial, stages, vectors, reverse, _ = walk
    weights = [_transposed(jnp.concatenate(jax.tree.leaves(stage[:2]))) for stage in stages]
    vectors = tuple(v[:, None] for v in vectors)

    def step(carry: tuple[Arrays, Array], now: Any) -> tuple[Any, Any]:
        (state, outputs), (t, valid) = carry, now
        x_t = _transposed(lax.dynamic_index_in_dim(x, t, 1, keepdims=False))

        def gates_of(i: int, fed: Array) -> Array:
            weight_x, weight_h, bias = stages[i]
            used = [v for v, w in ((x_t, weight_x), (fed, weight_h)) if w is not None]
            product = lax.optimization_barrier(weights[i] @ jnp.concatenate(used))
            return product if bias is None else product + bias[:, None]

        new, hidden, gates = _advance(walk, gates_of, state, vectors, valid, axis=0)
        outputs = lax.dynamic_update_index_in_dim(outputs, _transposed(hidden), t, 1)
        return (new, outputs), jax.tree.map(_transposed, (state, gates))

    outputs = jnp.zeros((*x.shape[:2], initial[0].shape[1]), x.dtype)
    steps = jnp.arange(x.shape[1]), None if valid is None else valid.T
    first = tuple(map(_transposed, initial)), outputs
    (last, outputs), saved = lax.scan(step, first, steps, reverse=reverse)
    return outputs, tuple(s.T for s in last), *saved


def _advance(
    walk: Walk,
    gates_of: Callable[[int, Array], Array],
    state: Arrays,
    vectors: Arrays,
    valid: Array | None,
    axis: int,
) -> tuple[Arrays, Array, Arrays]:
    """Takes one step with features along `axis`; returns the state, output and stages' gates."""
    size = state[0].shape[axis]
    stages: Arrays = ()
    for i in range(len(walk.stages)):
        fed = walk.cell.feed(_split(stages, size, axis), state[0])
        stages += (walk.kept(gates_of(i, fed)),)
    new = walk.kept(walk.cell.update(_split(stages, size, axis), state, vectors))
    if valid is None:
        return new, new[0], stages
    return _where(valid, new, state), jnp.where(valid, new[0], 0), stages


def backward(
    walk: Walk, states: Arrays, gates: Arrays, cotangents: Sequence[Array]
) -> tuple[Array, Arrays, tuple[tuple[Stage, ...], Arrays]]:
    """Returns the gradients of x, of the state, and of the stages and vectors.

    The loop finds only those of the states and gates.
    """
    cell, x, valid, initial, stages, vectors, reverse, _ = walk
    size = initial[0].shape[1]
    transposed = [None if s.weight_h is None else walk.transposed(s.weight_h) for s in stages]

    def step(carry: tuple[Arrays, Arrays], now: Any) -> tuple[Any, Arrays]:
        d_state, d_vectors = carry
        state, gates, d_hidden, valid = walk.kept(now)
        d_new = (d_state[0] + d_hidden, *d_state[1:])
        if valid is not None:
            d_new = tuple(jnp.where(valid, d, 0) for d in d_new)
        pull = jax.vjp(cell.update, _split(gates, size), state, vectors)[1]
        d_blocks, d_old, d_more = walk.kept(pull(d_new))

        d_gates: Arrays = ()
        for i, weight in reversed(list(enumerate(transposed))):
            earlier = _split(gates[:i], size)
            d_blocks, own = d_blocks[: len(earlier)], d_blocks[len(earlier) :]
            d_gates = (jnp.concatenate(own, axis=1), *d_gates)
            if weight is not None:
                d_earlier, d_h = jax.vjp(cell.feed, earlier, state[0])[1](d_gates[0] @ weight)
                d_blocks, d_old = _add(d_blocks, d_earlier), (d_old[0] + d_h, *d_old[1:])
        d_old = d_old if valid is None else _where(valid, d_old, d_state)
        return (d_old, _add(d_vectors, d_more)), d_gates

    first = tuple(cotangents[1:]), tuple(map(jnp.zeros_like, vectors))
    flags = None if valid is None else valid.T[:, :, None]
    steps = states, gates, cotangents[0].swapaxes(0, 1), flags
    (d_initial, d_vectors), d_gates = lax.scan(step, first, steps, reverse=not reverse)

    def weight_gradient(fed: Array, d: Array) -> Array:
        if not walk.is_tuned:
            return jnp.einsum("tbi,tbo->io", fed, d)
        return _transposed(lax.collapse(fed, 0, 2)) @ lax.collapse(d, 0, 2)

    d_stages, d_inputs = [], []
    for i, ((weight_x, weight_h, bias), d) in enumerate(zip(stages, d_gates, strict=True)):
        fed = cell.feed(_split(gates[:i], size), states[0])
        d_inputs.append(None if weight_x is None else d @ walk.transposed(weight_x))
        d_stages.append(
            Stage(
                None if weight_x is None else weight_gradient(x.swapaxes(0, 1), d),
                None if weight_h is None else weight_gradient(fed, d),
                None if bias is None else d.sum((0, 1)),
            )
        )
    return _sum_present(d_inputs).swapaxes(0, 1), d_initial, (tuple(d_stages), d_vectors)


def _split(stages: Arrays, size: int, axis: int = -1) -> Arrays:
    """Cuts the stages' gates into one array for each gate."""
    return tuple(g for z in stages for g in jnp.split(z, z.shape[axis] // size, axis))


def _transposed(matrix: Array) -> Array:
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _sum_present(*terms: Any) -> Array:
    return functools.reduce(jnp.add, jax.tree.leaves(terms))


def _add(a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, a, b)


def _where(valid: Array, a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(functools.partial(jnp.where, valid), a, b)
