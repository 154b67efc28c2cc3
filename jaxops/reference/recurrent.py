"""A recurrent layer as one plain scan."""

import jax.numpy as jnp
from jax import Array, lax

from jaxops.numerics.cells import ACTIVATIONS, gru_reset, gru_update, lstm_cell
from jaxops.numerics.moments import masked


def layer(
    *,
    x: Array,
    h: Array,
    weight_x: Array,
    weight_h: Array,
    cell: str,
    activations: tuple[str, ...],
    reverse: bool,
    c: Array | None = None,
    valid: Array | None = None,
    bias: Array | None = None,
    peephole: Array | None = None,
    candidate_bias: Array | None = None,
    projection: Array | None = None,
) -> tuple[Array, ...]:
    """Returns the hidden states [B, T, D], then the last h, and an LSTM's last c."""
    acts = [ACTIVATIONS[name] for name in activations]

    def lstm(z: Array, h: Array, c: Array) -> tuple[Array, ...]:
        peepholes = None if peephole is None else jnp.split(peephole, 3)
        c, h = lstm_cell(jnp.split(z + h @ weight_h, 4, 1), c, peepholes, *acts)
        return h if projection is None else h @ projection, c

    def gru(z: Array, h: Array) -> tuple[Array, ...]:
        (zu, zr, zs), (hu, hr, hs) = jnp.split(z, 3, 1), jnp.split(h @ weight_h, 3, 1)
        if cell == "torch":
            zs += gru_reset(zr + hr, hs if candidate_bias is None else hs + candidate_bias, acts[0])
        else:
            zs += gru_reset(zr + hr, h, acts[0]) @ jnp.split(weight_h, 3, 1)[2]
        return (gru_update(zu + hu, zs, h, acts[0], acts[1], gate_keeps_state=cell != "paddle"),)

    def step(
        state: tuple[Array, ...], now: tuple[Array, Array | None]
    ) -> tuple[tuple[Array, ...], Array]:
        x, valid = now
        z = x @ weight_x if bias is None else x @ weight_x + bias
        new = lstm(z, *state) if cell == "lstm" else gru(z, *state)
        return tuple(map(masked, new, [valid] * len(new), state)), masked(new[0], valid)

    steps = x.swapaxes(0, 1), None if valid is None else valid.T[:, :, None]
    first: tuple[Array, ...] = (h,) if c is None else (h, c)
    last, hidden = lax.scan(step, first, steps, reverse=reverse)
    return hidden.swapaxes(0, 1), *last
