"""The one definition of each cell, shared by the layers and by Paddle's kernels.

Gates come as pre-activations, one array each, in Paddle's order. Every formula is elementwise.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

Activation: TypeAlias = Callable[[Array], Array]

ACTIVATIONS: Mapping[str, Activation] = {
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "identity": lambda x: x,
}


def lstm_cell(
    gates: Sequence[Array],
    c_prev: Array | None,
    peepholes: Sequence[Array] | None,
    act_gate: Activation,
    act_cand: Activation,
    act_cell: Activation,
) -> tuple[Array, Array]:
    """Returns (c, h). Gates are candidate, input, forget, output; the last three have peepholes.

    A first step has no `c_prev`, and never reads the forget gate.
    """
    candidate, input_gate, forget_gate, output_gate = gates
    if peepholes and c_prev is not None:
        input_gate = input_gate + peepholes[0] * c_prev
        forget_gate = forget_gate + peepholes[1] * c_prev
    c = act_cand(candidate) * act_gate(input_gate)
    if c_prev is not None:
        c = c + c_prev * act_gate(forget_gate)
    if peepholes:
        output_gate = output_gate + peepholes[2] * c
    return c, act_cell(c) * act_gate(output_gate)


def gru_reset(reset_gate: Array, x: Array, act_gate: Activation) -> Array:
    """Applies the reset gate: to the state in Paddle, and to the state's matmul in PyTorch."""
    return act_gate(reset_gate) * x


def gru_update(
    update_gate: Array,
    candidate: Array,
    h_prev: Array | None,
    act_gate: Activation,
    act_cand: Activation,
    gate_keeps_state: bool = False,
) -> Array:
    """Returns the new state, a blend of the candidate and `h_prev`, which a first step lacks."""
    u = act_gate(update_gate)
    take, keep = (1 - u, u) if gate_keeps_state else (u, 1 - u)
    h = take * act_cand(candidate)
    return h if h_prev is None else h + keep * h_prev
