"""`any`, `all` and `count_nonzero` as folds, since XLA reduces integers in scalar loops."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxops.core.backends import Passes
from jaxops.core.origin import Origin
from jaxops.numerics.reductions import ADD, Reduction
from jaxops.xla import tuning
from jaxops.xla.reductions import fold_values, folding

_NONZEROS = Reduction("nonzeros", ADD, lambda x: x != 0)
_ZEROS = Reduction("zeros", ADD, lambda x: x == 0)


class Call(NamedTuple):
    """The reference's operands and options, and their target."""

    x: Array
    kind: str
    axes: tuple[int, ...]
    on_cpu: bool
    partitioned: bool
    origin: Origin
    where: Array | None = None


def unsupported_reason(call: Call) -> str | None:
    """Returns why the formula should run instead, or None."""
    x = call.x
    if not call.on_cpu:
        return "its form is tuned for a CPU"
    if x.size < tuning.SMALLEST_TUNED or not tuning.SHORT_ROW < _length(call) < 2**31:
        return "the formula is as fast at this size"
    if x.dtype == bool and call.kind != "count_nonzero":
        return "the formula is as fast"
    if call.partitioned or call.origin is Origin.EXPANDED:
        return "folding would store or gather its input"
    return None


def _length(call: Call) -> int:
    return math.prod(call.x.shape[a] for a in call.axes)


def forward(call: Call) -> tuple[Array]:
    """Returns what the reference does."""
    shape = [n for a, n in enumerate(call.x.shape) if a not in call.axes]
    x, where, axes = folding.merge_axes(call.x, call.where, call.axes)
    counted, stored = _ZEROS if call.kind == "all" else _NONZEROS, call.origin is Origin.STORED
    count = fold_values(x, where, counted, axes, jnp.int32, stored=stored).reshape(shape)
    return ({"any": count > 0, "all": count == 0}.get(call.kind, count.astype(int)),)


PASSES = Passes(Call, forward, unsupported_reason=unsupported_reason)
