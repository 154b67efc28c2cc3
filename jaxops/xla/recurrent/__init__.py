"""The LSTM and GRU, with a backward pass that keeps large products out of the loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core.autodiff import Operands
from jaxops.core.backends import Passes
from jaxops.xla.recurrent import gradients, stages, walk
from jaxops.xla.recurrent.stages import Weights


class Call(NamedTuple):
    """The operands and options that `ops.recurrent.layers` describes, and their target."""

    x: Array
    h: Array
    weight_x: Array
    weight_h: Array
    cell: str
    activations: tuple[str, ...]
    reverse: bool
    on_cpu: bool
    partitioned: bool
    c: Array | None = None
    valid: Array | None = None
    bias: Array | None = None
    peephole: Array | None = None
    candidate_bias: Array | None = None
    projection: Array | None = None
    saving: bool = False

    @property
    def weights(self) -> Weights:
        return Weights(*(getattr(self, name) for name in Weights._fields))

    def walk(self) -> walk.Walk:
        return walk.Walk(
            stages.describe(self.cell, self.activations),
            self.x,
            self.valid,
            (self.h,) if self.c is None else (self.h, self.c),
            *stages.arrange(self.cell, self.weights),
            self.reverse,
            is_tuned=self.on_cpu and not self.partitioned,
            projection=self.projection,
        )


def unsupported_reason(call: Call) -> str | None:
    """Returns why there is no loop to tune, or None."""
    return "an axis is empty" if call.x.shape[1] == 0 or call.h.size == 0 else None


def forward(call: Call) -> list[Array]:
    """Returns the hidden states and the last state, then if `saving` what `backward` needs."""
    hidden, last, *saved = walk.forward(call.walk(), call.saving)
    return [hidden, *last, *jax.tree.leaves(saved)]


def backward(call: Call, outputs: Sequence[Array], cotangents: Operands) -> dict[str, Any]:
    """Returns the gradient of every operand that has one."""
    steps = call.walk()
    count = 1 + len(steps.state)
    given = zip(outputs[:count], cotangents, strict=False)
    d_x, d_state, d_arranged, d_projection = gradients.backward(
        steps,
        states=tuple(outputs[count : 2 * count - 1]),
        gates=tuple(outputs[2 * count - 1 :]),
        cotangents=[jnp.zeros_like(y) if d is None else d for y, d in given],
    )
    (d_weights,) = jax.vjp(lambda w: stages.arrange(call.cell, w), call.weights)[1](d_arranged)
    of_state = dict(zip("hc", d_state, strict=False))
    return {"x": d_x, "projection": d_projection, **of_state, **d_weights._asdict()}


PASSES = Passes(Call, forward, backward, unsupported_reason, differentiable_forward=forward)
