"""Layer norm and RMS norm, and their backward pass, with no intermediate of the input's size.

A forward pass over many slices is one chain that always rescales, which XLA fuses with the code
around it. Otherwise the input is stored and read by separate passes, which seldom rescale.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.autodiff import Operands
from jaxops.core.backends import Passes
from jaxops.core.tracing import outlined
from jaxops.numerics.moments import average, count, masked, root_of, squares_are_in_range
from jaxops.xla import tuning
from jaxops.xla.moments import Moments, careful_moments, deviations, moments
from jaxops.xla.passes import redo_unless, separate_copies


class Call(NamedTuple):
    """The operands, all of one rank, the options, and what dispatch adds to them."""

    x: Array
    axes: tuple[int, ...]
    epsilon: float
    centered: bool
    on_cpu: bool
    partitioned: bool
    exported: bool
    wanted: frozenset[str]
    scale: Array | None = None
    bias: Array | None = None
    where: Array | None = None

    @property
    def in_passes(self) -> bool:
        slices = math.prod(n for a, n in enumerate(self.x.shape) if a not in self.axes)
        fuses = tuning.XLA_FUSES_PASSES and slices >= tuning.FEWEST_FUSED_SLICES and not self.wanted
        return self.on_cpu and not fuses and self.x.size >= tuning.SMALLEST_TUNED


def forward(call: Call) -> tuple[Array, ...]:
    """Returns (y, mean, variance) if `centered`, else (y,)."""
    stats = _statistics(call)
    gain = lax.rsqrt(_spread(call, stats))
    x, stats, gain = next(separate_copies((call.x, stats, gain), call.in_passes))
    y = _times(deviations(x, call.where, stats.unit, stats.mean) * gain, call.scale)
    y = masked(y if call.bias is None else y + call.bias.astype(y.dtype), call.where)
    if not call.centered:
        return (y.astype(x.dtype),)
    size = 1 / stats.unit
    mean, variance = jnp.add(*stats.mean) * size, stats.variance * size * size
    return y.astype(x.dtype), mean.squeeze(call.axes), variance.squeeze(call.axes)


def backward(call: Call, outputs: Sequence[Array], cotangents: Operands) -> dict[str, Array]:
    """Returns the gradients of `x`, `scale` and `bias`.

    With h the normalized input and g = dy * scale,
    dx = (g - mean(g) - h * mean(g * h)) / sqrt(variance + epsilon).
    """
    x, where, axes = call.x, call.where, call.axes
    dy, d_mean, d_variance = (*cotangents, None, None)[:3]
    dy = jnp.zeros_like(x) if dy is None else dy
    # The returned mean is rounded and the returned variance may be infinite, so neither serves.
    stats = _statistics(call)
    spread = _spread(call, stats)
    gain = lax.rsqrt(spread)
    if not root_of(call.epsilon, gain.dtype):  # A slice that is then 0 / 0 has no gradient.
        gain = masked(gain, spread != 0)
    # If both passes shared the broadcast scale, XLA would write it out in full.
    scale = next(separate_copies(call.scale, call.on_cpu))
    copies = separate_copies((x, dy, scale, stats, gain), call.in_passes)

    def new_pass() -> tuple[Array, Array, Array]:
        x, dy, scale, stats, gain = next(copies)
        dy = dy.astype(gain.dtype)
        h = masked(deviations(x, None, stats.unit, stats.mean) * gain, where)
        return h, masked(dy, where), masked(_times(dy, scale), where)

    h, _, g = new_pass()
    slope = average(g * h, where, axes)
    level = average(new_pass()[2], where, axes) if call.centered else 0
    h, _, g = new_pass()
    dx = (g - level - h * slope) * (gain * stats.unit)
    n = jnp.maximum(count(dx, where, axes), 1)
    if d_mean is not None:
        dx += jnp.expand_dims(d_mean, axes) / n
    if d_variance is not None:
        z = deviations(x, where, stats.unit, stats.mean)
        dx += z * (2 / n) / stats.unit * jnp.expand_dims(d_variance, axes)

    gradients = {"x": masked(dx, where).astype(x.dtype)}
    if call.scale is not None:
        h, dy, _ = new_pass()
        gradients["scale"] = _sum_like(h * dy, call.scale)
    if call.bias is not None:
        gradients["bias"] = _sum_like(new_pass()[1], call.bias)
    return gradients


def _statistics(call: Call) -> Moments:
    def moments_of(x: Array, where: Array | None) -> Moments:
        rest = (call.axes, call.centered, call.in_passes)
        careful = functools.partial(
            careful_moments, x, where, *rest, root_of(call.epsilon, x.dtype)
        )
        if not call.in_passes:
            return careful()
        stats = moments(x, where, None, *rest)
        return redo_unless(squares_are_in_range(_spread(call, stats)), stats, careful)

    if not call.in_passes:
        return moments_of(call.x, call.where)
    # All passes read the stored input, and none an unrounded form that XLA computes for it.
    function = moments_of if call.partitioned or call.exported else outlined(moments_of)
    return function(lax.optimization_barrier(call.x), call.where)


def _spread(call: Call, stats: Moments) -> Array:
    return stats.variance + jnp.square(root_of(call.epsilon, call.x.dtype) * stats.unit)


def _times(y: Array, scale: Array | None) -> Array:
    return y if scale is None else y * scale.astype(y.dtype)


def _sum_like(terms: Array, parameter: Array) -> Array:
    shared = [a for a in range(terms.ndim) if parameter.shape[a] != terms.shape[a]]
    return terms.sum(shared).reshape(parameter.shape).astype(parameter.dtype)


PASSES = Passes(Call, forward, backward)
