"""Runs any recurrent cell over time, with a backward pass that keeps big products out of the loop.

A cell's gates come in stages. Each stage computes `x @ weight_x + fed @ weight_h + bias`, where
`fed` depends on the hidden state and on the gates of earlier stages. All else is elementwise, so
a cell works on arrays of any layout.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.autodiff import Function, Operands, differentiable
from jaxops.core.kernel_call import KernelCall, call_kernel
from jaxops.core.sharding import Labels, Signature, vary_like
from jaxops.core.tracing import with_current_settings

Arrays: TypeAlias = tuple[Array, ...]

# Projecting all inputs first is the faster way until the result outgrows the cache.
_MOST_PROJECTED_BYTES = 2**24
# One 256-bit vector of float32.
_LANES = 8


class Stage(NamedTuple):
    """The weights [M, nD] and [D, nD] and the bias [nD] of n gates. Any may be absent."""

    weight_x: Array | None
    weight_h: Array | None
    bias: Array | None


class Cell(NamedTuple):
    """The elementwise part of a step.

    Attributes:
        update: (all gates, state, vectors) -> the new state, whose first entry is the hidden one.
        feed: (the gates of earlier stages, hidden state) -> what a stage's `weight_h` multiplies.
    """

    update: Callable[[Arrays, Arrays, Arrays], Arrays]
    feed: Callable[[Arrays, Array], Array] = lambda _, hidden: hidden


class _Inputs(NamedTuple):
    x: Array  # [B, T, M]
    valid: Array | None  # [B, T]
    state: Arrays  # each [B, D]
    stages: tuple[Stage, ...]
    vectors: Arrays  # each [D]


def run_cell(
    cell: Cell,
    stages: Sequence[Stage],
    vectors: Arrays,
    x: Array,
    state: Arrays,
    valid: Array | None,
    *,
    reverse: bool,
) -> Sequence[Array]:
    """Returns the hidden states [B, T, D], then the entries of the last state.

    A step that is not `valid` gives 0 and leaves the state as it is.
    """
    if x.shape[1] == 0 or state[0].size == 0:
        return jnp.zeros((*x.shape[:2], state[0].shape[1]), x.dtype), *state
    if valid is not None:
        x = jnp.where(valid[..., None], x, 0)  # A NaN here would reach the weights' gradient.
    operands, tree = jax.tree.flatten(vary_like(_Inputs(x, valid, state, tuple(stages), vectors)))
    num_batched, num_results = len(jax.tree.leaves((x, valid, state))), 1 + len(state)

    def walk(how: Callable[..., Any], *operands: Array) -> list[Array]:
        return jax.tree.leaves(how(cell, jax.tree.unflatten(tree, operands), reverse))

    def walk_back(wanted: tuple[bool, ...], *arrays: Array) -> list[Array]:
        inputs, rest = jax.tree.unflatten(tree, arrays[: len(operands)]), arrays[len(operands) :]
        cotangents, saved = rest[:num_results], rest[num_results:]
        gradients = _backward(
            cell, inputs, saved[: len(state)], saved[len(state) :], cotangents, reverse
        )
        return list(itertools.compress(jax.tree.leaves(gradients), wanted))

    # As kernels, both passes see one device's shard of the batch, and may lay it out as they like.
    of_operands = tuple(
        _labels(a.ndim, 0 if i < num_batched else None) for i, a in enumerate(operands)
    )
    of_outputs = (_labels(3, 0), *[_labels(2, 0)] * len(state))
    of_outputs += (_labels(3, 1),) * (len(state) + len(stages))

    def forward(*operands: Array) -> Sequence[Array]:
        signature = Signature(of_operands, of_outputs)
        return _launch("recurrent", functools.partial(walk, _walk), signature, operands)

    def backward(
        operands: Any, outputs: Sequence[Array], cotangents: Operands, wanted: tuple[bool, ...]
    ) -> Sequence[Array]:
        given = zip(outputs[:num_results], cotangents, strict=False)
        arrays = *operands, *(jnp.zeros_like(y) if d is None else d for y, d in given)
        arrays += tuple(outputs[num_results:])
        of_gradients = tuple(itertools.compress(of_operands, wanted))
        signature = Signature(of_operands + of_outputs, of_gradients)
        return _launch(
            "recurrent_backward", functools.partial(walk_back, wanted), signature, arrays
        )

    passes: Any = forward, backward, functools.partial(walk, _walk_narrow)
    return differentiable(*(with_current_settings(p) for p in passes))(*operands)[:num_results]


def _labels(ndim: int, batch_axis: int | None) -> Labels:
    return tuple("batch" if axis == batch_axis else None for axis in range(ndim))


def _launch(
    name: str, function: Function, signature: Signature, arrays: Sequence[Array]
) -> Sequence[Array]:
    function = with_current_settings(function)
    return call_kernel(KernelCall(name, lambda _, *xs: function(*xs), function, signature), arrays)


def _walk(cell: Cell, inputs: _Inputs, reverse: bool) -> tuple[Any, ...]:
    """Returns the hidden states [B, T, D] and the last state, then what the backward pass needs.

    That is each step's previous state and its stages' gates, [T, B, ...]. XLA drops them where
    they are not used.
    """
    return (_walk_wide if _is_wide(inputs) else _walk_narrow)(cell, inputs, reverse)


def _is_wide(inputs: _Inputs) -> bool:
    batch, steps, _ = inputs.x.shape
    gates = sum(s.weight_x.shape[1] for s in inputs.stages if s.weight_x is not None)
    # A product whose minor axis ends in part of a vector is slow, unless that axis is long.
    fills_vectors = batch % _LANES == 0 or batch >= 4 * _LANES
    return fills_vectors and batch * steps * gates * inputs.x.dtype.itemsize > _MOST_PROJECTED_BYTES


def _walk_narrow(cell: Cell, inputs: _Inputs, reverse: bool) -> tuple[Any, ...]:
    """Projects all inputs in one product, so that a step reads the recurrent weights alone."""
    x, valid, initial, stages, vectors = inputs
    x = x.swapaxes(0, 1)

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        projections, valid = now

        def gates_of(i: int, fed: Array) -> Array:
            _, weight_h, bias = stages[i]
            product = None if weight_h is None else fed @ weight_h
            return _sum_present(lax.optimization_barrier((projections[i], product)), bias)

        new, hidden, gates = _advance(cell, len(stages), gates_of, state, vectors, valid, axis=1)
        return new, (hidden, state, gates)

    projections = [None if s.weight_x is None else x @ s.weight_x for s in stages]
    steps = projections, None if valid is None else valid.T[:, :, None]
    last, (hidden, *saved) = lax.scan(step, initial, steps, reverse=reverse)
    return hidden.swapaxes(0, 1), last, *saved


def _walk_wide(cell: Cell, inputs: _Inputs, reverse: bool) -> tuple[Any, ...]:
    """Keeps the batch in the minor axis, so that the weights are the left operand of a product.

    XLA:CPU repacks the right operand in every call, and here that is the small one.
    """
    x, valid, initial, stages, vectors = inputs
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

        new, hidden, gates = _advance(cell, len(stages), gates_of, state, vectors, valid, axis=0)
        outputs = lax.dynamic_update_index_in_dim(outputs, _transposed(hidden), t, 1)
        return (new, outputs), jax.tree.map(_transposed, (state, gates))

    outputs = jnp.zeros((*x.shape[:2], initial[0].shape[1]), x.dtype)
    steps = jnp.arange(x.shape[1]), None if valid is None else valid.T
    first = tuple(map(_transposed, initial)), outputs
    (last, outputs), saved = lax.scan(step, first, steps, reverse=reverse)
    return outputs, tuple(s.T for s in last), *saved


def _advance(
    cell: Cell,
    num_stages: int,
    gates_of: Callable[[int, Array], Array],
    state: Arrays,
    vectors: Arrays,
    valid: Array | None,
    axis: int,
) -> tuple[Arrays, Array, Arrays]:
    """Takes one step with features along `axis`; returns the state, output and stages' gates."""
    size = state[0].shape[axis]
    stages: Arrays = ()
    for i in range(num_stages):
        fed = cell.feed(_split(stages, size, axis), state[0])
        stages += (lax.optimization_barrier(gates_of(i, fed)),)
    new = lax.optimization_barrier(cell.update(_split(stages, size, axis), state, vectors))
    if valid is None:
        return new, new[0], stages
    return _where(valid, new, state), jnp.where(valid, new[0], 0), stages


def _backward(
    cell: Cell,
    inputs: _Inputs,
    states: Arrays,
    gates: Arrays,
    cotangents: Sequence[Array],
    reverse: bool,
) -> _Inputs:
    """Returns the gradient of each input. The loop finds only those of the states and gates."""
    x, valid, initial, stages, vectors = inputs
    size = initial[0].shape[1]
    transposed = [None if s.weight_h is None else _transposed(s.weight_h) for s in stages]

    def step(carry: tuple[Arrays, Arrays], now: Any) -> tuple[Any, Arrays]:
        d_state, d_vectors = carry
        state, gates, d_hidden, valid = lax.optimization_barrier(now)
        d_new = (d_state[0] + d_hidden, *d_state[1:])
        if valid is not None:
            d_new = tuple(jnp.where(valid, d, 0) for d in d_new)
        pull = jax.vjp(cell.update, _split(gates, size), state, vectors)[1]
        d_blocks, d_old, d_more = lax.optimization_barrier(pull(d_new))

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
        return _transposed(lax.collapse(fed, 0, 2)) @ lax.collapse(d, 0, 2)

    d_stages, d_inputs = [], []
    for i, ((weight_x, weight_h, bias), d) in enumerate(zip(stages, d_gates, strict=True)):
        fed = cell.feed(_split(gates[:i], size), states[0])
        d_inputs.append(None if weight_x is None else d @ _transposed(weight_x))
        d_stages.append(
            Stage(
                None if weight_x is None else weight_gradient(x.swapaxes(0, 1), d),
                None if weight_h is None else weight_gradient(fed, d),
                None if bias is None else d.sum((0, 1)),
            )
        )
    # `valid` only holds its place among the leaves.
    d_x = _sum_present(d_inputs).swapaxes(0, 1)
    return _Inputs(d_x, valid, d_initial, tuple(d_stages), d_vectors)


def _split(stages: Arrays, size: int, axis: int = -1) -> Arrays:
    """Cuts the stages' gates into one array for each gate."""
    return tuple(g for z in stages for g in jnp.split(z, z.shape[axis] // size, axis))


def _transposed(matrix: Array) -> Array:
    """Transposes in memory. XLA would else fold it into the next product, on a slower path."""
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def _sum_present(*terms: Any) -> Array:
    return functools.reduce(jnp.add, jax.tree.leaves(terms))


def _add(a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(jnp.add, a, b)


def _where(valid: Array, a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(functools.partial(jnp.where, valid), a, b)
