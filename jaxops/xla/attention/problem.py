"""One call of attention in canonical form, with its sizes by name."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxops.core.arguments import accumulation_dtype


@dataclasses.dataclass(frozen=True)
class Problem:
    """The operands, then the static options.

    Attributes:
        padded: false if it is known that every query sees a key and every key is seen.
        band: where the ranges are known, (low, high): query t sees keys t + low <= s < t + high.
        reach: the most keys that a query sees. In one sequence, n consecutive queries see at
            most n - 1 more between them.
        sloped: whether the range moves from one query to the next.
    """

    query: Array
    key: Array
    value: Array
    key_start: Array
    key_end: Array
    bias: Array | None
    mask: Array | None
    sinks: Array | None
    dropout_seeds: Array | None
    _: dataclasses.KW_ONLY
    scale: float
    soft_cap: float | None
    dropout_rate: float
    heads_first: bool
    return_residual: bool
    padded: bool
    band: tuple[int, int] | None
    reach: int
    sloped: bool

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of logits and sums."""
        return accumulation_dtype(self.query.dtype, self.key.dtype, self.value.dtype)

    @property
    def num_queries(self) -> int:
        return self.query.shape[-2 if self.heads_first else -3]

    @property
    def num_keys(self) -> int:
        return self.key.shape[-2 if self.heads_first else -3]

    @property
    def lanes(self) -> tuple[int, ...]:
        """The axes along which the work is independent: the batch axes, then the key heads."""
        return (*self.query.shape[:-3], self.key.shape[-3 if self.heads_first else -2])

    @property
    def group(self) -> int:
        """The number of query heads to a key head."""
        return self.query.shape[-3 if self.heads_first else -2] // self.lanes[-1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.value.shape[-1])

    @property
    def has_ranges(self) -> bool:
        """Whether some query's range may leave out some key."""
        return (
            self.band is None or self.band[0] > 1 - self.num_queries or self.band[1] < self.num_keys
        )
