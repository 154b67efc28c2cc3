"""From a tile of products to probabilities: the arithmetic that every attention kernel shares."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import registers
from pallas_kernels.attention.registers import COLUMNS, ROWS, spread

LOG2_E = math.log2(math.e)


class Scoring(NamedTuple):
    """How products become logits."""

    scale: float
    soft_cap: float | None
    adjusted: bool  # whether there is a bias or a traced scale

    @property
    def is_plain(self) -> bool:
        """Whether the products serve as logits, with the scale left to the exponential."""
        # Dividing by a smaller scale could overflow.
        return self.scale > 1e-20 and self.soft_cap is None and not self.adjusted

    @property
    def unit(self) -> float:
        """What a kernel's logits must be multiplied by to give the true ones."""
        return self.scale if self.is_plain else 1.0

    def logits(
        self, products: Array, biases: Sequence[Array], traced_scale: Array | None
    ) -> tuple[Array, Array | None]:
        """Returns the logits, and their derivative over `scale`, unless that is 1."""
        if traced_scale is not None:
            logits, slope = self.logits(products * traced_scale, biases, None)
            return logits, traced_scale if slope is None else slope * traced_scale
        logits, slope = products, None
        if self.soft_cap is not None:
            squashed = capping_tanh(products * (self.scale / self.soft_cap), self.soft_cap)
            logits, slope = squashed * self.soft_cap, 1 - squashed * squashed
        elif not self.is_plain:
            logits = products * self.scale
        for bias in biases:
            # A hidden key's product may be NaN, which a sum would keep.
            logits = jnp.where(bias == -jnp.inf, -jnp.inf, logits + bias)
        return logits, slope

    def exp(self, difference: Array) -> Array:
        """Exponentiates a difference of logits.

        Subtracting first costs one more instruction than a fused multiply-add, but the largest
        logit then gives exactly 1, however large it is.
        """
        return jnp.exp2(difference * (self.unit * LOG2_E))


def capping_tanh(x: Array, cap: float) -> Array:
    """The GPU's own tanh is good to 2^-11, an error that the cap would multiply."""
    root = lax.rsqrt(jnp.exp2(x * (2 * LOG2_E)) + 1)
    result = 1 - 2 * root * root
    if cap <= 256:  # Its absolute error of 2^-21 then leaves a logit good to 2^-13.
        return result
    square = x * x
    return jnp.where(square < 0.01, x * (1 + square * (square * (2 / 15) - 1 / 3)), result)


def hide_outside_range(
    logits: Array,
    on_edge: Array,
    key_range: Callable[[], tuple[Array, Array]],
    keys_along: int,
) -> Array:
    """Sets to -inf the logits of keys that their query does not see, if the tile is `on_edge`.

    `key_range` gives each query's start and end, counted from the tile's first key. Where
    queries lie along the columns, it may give each key's range of queries in the same way.
    """

    def hide(logits: Array) -> Array:
        (start, end), (rows, columns) = key_range(), logits.shape
        if keys_along == ROWS:
            past_start = registers.indices(logits.shape, ROWS) - spread(
                start, logits.shape, COLUMNS
            )
        else:
            # From a narrow strip: the compiler would keep a whole tile's indices in registers.
            strip = registers.indices((rows, 8), COLUMNS) - spread(start, (rows, 8))
            past_start = lax.concatenate([strip + i for i in range(0, columns, 8)], COLUMNS)
        # Unsigned, one comparison tests both ends.
        length = spread(jnp.maximum(end - start, 0), logits.shape, 1 - keys_along)
        inside = past_start.astype(jnp.uint32) < length.astype(jnp.uint32)
        return jnp.where(inside, logits, -jnp.inf)

    return lax.cond(on_edge, hide, lambda logits: logits, logits)


class Running(NamedTuple):
    """The online softmax of each row: its largest logit so far, and its weights' sum."""

    peak: Array
    mass: Array

    @classmethod
    def empty(cls, rows: int) -> "Running":
        return cls(registers.filled((rows,), -jnp.inf), registers.filled((rows,), 0))

    def absorb(self, logits: Array, scoring: Scoring) -> tuple["Running", Array, Array]:
        """Returns the new state, the tile's weights, and the factor for all earlier weights."""
        peak = jnp.maximum(self.peak, logits.max(COLUMNS))
        origin = finite_origin(peak)
        weights = scoring.exp(logits - spread(origin, logits.shape))
        decay = scoring.exp(self.peak - origin)
        return Running(peak, self.mass * decay + weights.sum(COLUMNS)), weights, decay


def finite_origin(peak: Array) -> Array:
    """Returns what to subtract from logits. In a row with no key, -inf - -inf would be NaN."""
    return jnp.where(peak == -jnp.inf, 0, peak)


def normalizer(peak: Array, mass: Array, sink: Array | None) -> tuple[Array, Array]:
    """Returns the factor that normalizes a row's weights, and its log-sum-exp.

    `peak` is a true logit here. A row with no key has factor 0.
    """
    share: Array | float = 1.0
    total = mass
    if sink is not None:
        earlier, peak = peak, jnp.maximum(peak, sink)
        share = jnp.exp(earlier - finite_origin(peak))
        total = mass * share + sink_weight(sink, peak)
    return jnp.where(mass == 0, 0, share / total), peak + jnp.log(total)


def sink_weight(sink: Array, top: Array) -> Array:
    """Returns `exp(sink - top)`, which is 1 where both are the same infinity."""
    return jnp.exp(jnp.where(top == sink, 0, sink - top))
