"""Describes each cell as stages of matmuls, and the elementwise code between them.

Each stage computes some gates as `x @ weight_x + fed @ weight_h + bias`, where `fed` depends on the
hidden state and on the gates of earlier stages. So a cell works on arrays of any layout.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.numerics.cells import ACTIVATIONS, gru_reset, gru_update, lstm_cell

Arrays: TypeAlias = tuple[Array, ...]


class Weights(NamedTuple):
    """A layer's weights, as `LSTMWeights` and `GRUWeights` hold them."""

    weight_x: Array
    weight_h: Array
    bias: Array | None
    peephole: Array | None
    candidate_bias: Array | None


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


def arrange(cell: str, weights: Weights) -> tuple[tuple[Stage, ...], Arrays]:
    """Returns a cell's stages, and the vectors [D] that its elementwise part takes."""
    whole = Stage(weights.weight_x, weights.weight_h, weights.bias)
    if cell == "lstm":
        return (whole,), () if weights.peephole is None else tuple(jnp.split(weights.peephole, 3))
    if cell == "torch":
        stages = whole._replace(weight_h=None), Stage(None, weights.weight_h, None)
        return stages, tuple(jax.tree.leaves(weights.candidate_bias))
    # Paddle's candidate needs the reset gate before its matmul, so it is a later stage.
    edge = 2 * len(weights.weight_h)
    of_gates = jax.tree.map(lambda w: w[..., :edge], whole)
    return (of_gates, jax.tree.map(lambda w: w[..., edge:], whole)), ()


def describe(cell: str, activations: tuple[str, ...]) -> Cell:
    """Returns the elementwise part that goes with `arrange`."""
    acts = [ACTIVATIONS[name] for name in activations]

    def lstm(gates: Arrays, state: Arrays, peepholes: Arrays) -> Arrays:
        return lstm_cell(gates, state[1], peepholes, *acts)[::-1]

    def blend(gates: Arrays, state: Arrays, _: Arrays) -> Arrays:
        return (gru_update(gates[0], gates[2], state[0], acts[0], acts[1], cell != "paddle"),)

    def reset_state(gates: Arrays, h: Array) -> Array:
        return gru_reset(gates[1], h, acts[0]) if gates else h

    def reset_product(gates: Arrays, state: Arrays, biases: Arrays) -> Arrays:
        xu, xr, xs, hu, hr, hs = gates
        candidate = xs + gru_reset(xr + hr, sum(biases, hs), acts[0])
        return blend((xu + hu, xr + hr, candidate), state, ())

    return {"lstm": Cell(lstm), "torch": Cell(reset_product)}.get(cell, Cell(blend, reset_state))


def split(stages: Arrays, size: int) -> Arrays:
    """Cuts the stages' gates into one array for each gate."""
    return tuple(g for z in stages for g in jnp.split(z, z.shape[-1] // size, -1))


@dataclasses.dataclass(frozen=True)
class Layer:
    """The operands and options that `ops.recurrent.layers` describes.

    If `saving`, each step's previous state and each stage's gates, [T, B, ...], follow the outputs.
    """

    x: Array
    h: Array
    weight_x: Array
    weight_h: Array
    cell: str
    activations: tuple[str, ...]
    reverse: bool
    c: Array | None = None
    valid: Array | None = None
    bias: Array | None = None
    peephole: Array | None = None
    candidate_bias: Array | None = None
    projection: Array | None = None
    saving: bool = False

    @property
    def state(self) -> Arrays:
        return (self.h,) if self.c is None else (self.h, self.c)

    @property
    def size(self) -> int:
        """The units of each gate."""
        return self.state[-1].shape[1]

    @property
    def weights(self) -> Weights:
        return Weights(*(getattr(self, name) for name in Weights._fields))

    def arranged(self) -> tuple[tuple[Stage, ...], Arrays]:
        return arrange(self.cell, self.weights)

    def saved(self, outputs: Sequence[Array]) -> tuple[Arrays, Arrays]:
        """Returns the states and the gates among the outputs."""
        count = len(self.state)
        return tuple(outputs[1 + count : 1 + 2 * count]), tuple(outputs[1 + 2 * count :])

    def filled(self, outputs: Sequence[Array], cotangents: Sequence[Array | None]) -> list[Array]:
        """Returns the cotangents of the hidden states and the last state, with zeros for None."""
        given = zip(outputs[: 1 + len(self.state)], cotangents, strict=False)
        return [jnp.zeros_like(y) if d is None else d for y, d in given]

    def weight_gradients(self, d_stages: Sequence[Stage], d_vectors: Arrays) -> dict[str, Any]:
        """Returns the gradients of the weights by name, given those of what `arranged` gives."""
        pull = jax.vjp(functools.partial(arrange, self.cell), self.weights)[1]
        return pull((tuple(d_stages), d_vectors))[0]._asdict()
