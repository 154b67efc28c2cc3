"""Runs any cell over time. On a CPU it stops with the longest sequence."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.xla import tuning
from jaxops.xla.passes import largest_in_batch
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
    projection: Array | None  # [D, P]: what makes the first state and the outputs narrower

    def kept(self, tree: T) -> T:
        """Ends a CPU's fusion, which would else redo the work in each use. A GPU's goes on."""
        return lax.optimization_barrier(tree) if self.is_tuned else tree

    def transposed(self, matrix: Array) -> Array:
        """On a CPU, transposes in memory. Folded into a product, that takes a slower path."""
        return _transposed(matrix) if self.is_tuned else matrix.T

    def scan(self, step: Callable[..., Any], carry: T, steps: Any, reverse: bool) -> tuple[T, Any]:
        """Is `lax.scan`, but may leave out the steps that no sequence has. They give zeros."""
        if (count := self._longest()) is None:
            return lax.scan(step, carry, steps, reverse=reverse)

        def at(t: Any) -> Any:
            return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, t, 0, False), steps)

        def body(i: Array, state: tuple[T, Any]) -> tuple[T, Any]:
            t = count - 1 - i if reverse else i
            carry, new = step(state[0], at(t))
            put = functools.partial(lax.dynamic_update_index_in_dim, index=t, axis=0)
            return carry, jax.tree.map(put, state[1], new)

        shapes = jax.eval_shape(lambda: step(carry, at(0))[1])
        zeros = jax.tree.map(lambda y: jnp.zeros((self.x.shape[1], *y.shape), y.dtype), shapes)
        return lax.fori_loop(0, count, body, (carry, zeros))

    def in_bulk(self, function: Callable[..., tuple[Any, T]], *arrays: Any) -> tuple[Any, T]:
        """Calls a function of many steps `[T, ...]` on a few more than the longest sequence has.

        It returns arrays of those steps, which are filled up with zeros, and sums over them.
        """
        steps = self.x.shape[1]
        if (count := self._longest()) is None:
            return function(*arrays)

        def on_first(n: int) -> tuple[Any, T]:
            by_step, sums = function(*jax.tree.map(lambda x: x[:n], arrays))
            widths = [(0, steps - n), (0, 0), (0, 0)]
            return jax.tree.map(lambda y: jnp.pad(y, widths), by_step), sums

        stride = -(-steps // tuning.BULK_LENGTHS)
        branches = [
            functools.partial(on_first, min(n, steps))
            for n in range(stride, steps + stride, stride)
        ]
        return lax.switch((count - 1) // stride, branches)

    def _longest(self) -> Array | None:
        # Any other device would wait for the host at each step of a loop of unknown length.
        if self.valid is None or not self.is_tuned or self.x.shape[1] < tuning.FEWEST_SKIPPED_STEPS:
            return None
        return largest_in_batch(self.valid.sum(1, dtype=jnp.int32))


def forward(walk: Walk, saving: bool) -> tuple[Any, ...]:
    """Returns the hidden states [B, T, D] and the last state, then what a backward pass needs.

    If `saving`, that is each step's previous state and its stages' gates, [T, B, ...].
    """
    return (_walk_wide if walk.is_tuned and _is_wide(walk) else _walk_narrow)(walk, saving)


def _is_wide(walk: Walk) -> bool:
    batch, steps, _ = walk.x.shape
    gates = sum(s.weight_x.shape[1] for s in walk.stages if s.weight_x is not None)
    # A product whose minor axis ends in part of a vector is slow, unless that axis is long.
    fills_vectors = batch % tuning.LANES == 0 or batch >= 4 * tuning.LANES
    projected = batch * steps * gates * walk.x.dtype.itemsize
    return fills_vectors and projected > tuning.MOST_PROJECTED_BYTES


def _walk_narrow(walk: Walk, saving: bool) -> tuple[Any, ...]:
    """Projects all inputs in one product, so that a step reads the recurrent weights alone."""

    def step(state: Arrays, now: Any) -> tuple[Arrays, Any]:
        projections, valid = now

        def gates_of(i: int, fed: Array) -> Array:
            _, weight_h, bias = walk.stages[i]
            product = None if weight_h is None else fed @ weight_h
            return sum_present(walk.kept((projections[i], product)), bias)

        new, hidden, gates = _advance(walk, gates_of, state, walk.vectors, valid, axis=1)
        return new, (hidden, state, gates)[: 1 + 2 * saving]

    def project(x: Array) -> tuple[Any, None]:
        return [None if s.weight_x is None else x @ s.weight_x for s in walk.stages], None

    projections, _ = walk.in_bulk(project, walk.x.swapaxes(0, 1))
    steps = projections, None if walk.valid is None else walk.valid.T[:, :, None]
    last, (hidden, *saved) = walk.scan(step, walk.state, steps, walk.reverse)
    return hidden.swapaxes(0, 1), last, *saved


def _walk_wide(walk: Walk, saving: bool) -> tuple[Any, ...]:
    """Keeps the batch in the minor axis, so that the weights are the left operand of a product.

    XLA:CPU repacks the right operand in every call, and here that is the small one.
    """
    _, x, valid, initial, stages, vectors, reverse, *_ = walk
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
        return (new, outputs), jax.tree.map(_transposed, (state, gates) if saving else ())

    outputs = jnp.zeros((*x.shape[:2], initial[0].shape[1]), x.dtype)
    steps = jnp.arange(x.shape[1]), None if valid is None else valid.T
    first = tuple(map(_transposed, initial)), outputs
    (last, outputs), saved = walk.scan(step, first, steps, reverse)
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
    size = state[-1].shape[axis]
    stages: Arrays = ()
    for i in range(len(walk.stages)):
        fed = walk.cell.feed(split(stages, size, axis), state[0])
        stages += (walk.kept(gates_of(i, fed)),)
    new = walk.kept(walk.cell.update(split(stages, size, axis), state, vectors))
    if (projection := walk.projection) is not None:
        new = (new[0] @ projection if axis else projection.T @ new[0], *new[1:])
    if valid is None:
        return new, new[0], stages
    return select(valid, new, state), jnp.where(valid, new[0], 0), stages


def split(stages: Arrays, size: int, axis: int = -1) -> Arrays:
    """Cuts the stages' gates into one array for each gate."""
    return tuple(g for z in stages for g in jnp.split(z, z.shape[axis] // size, axis))


def _transposed(matrix: Array) -> Array:
    return lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def sum_present(*terms: Any) -> Array:
    return functools.reduce(jnp.add, jax.tree.leaves(terms))


def select(valid: Array, a: Arrays, b: Arrays) -> Arrays:
    return jax.tree.map(functools.partial(jnp.where, valid), a, b)
