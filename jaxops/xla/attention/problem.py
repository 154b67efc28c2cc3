"""One call of attention in canonical form, with its sizes by name."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxops.core.arguments import accumulation_dtype


@dataclasses.dataclass(frozen=True)
class Problem:
    """The operands, the static options, and what dispatch adds to them.

    Attributes:
        key, value, mask: may each be a `views.View`.
        unrounded: whether the output keeps the accumulator's dtype.
        needs_residual: whether the caller reads the log-sum-exp.
        saving: whether a backward pass may follow.
        padded: false if it is known that every query sees a key and every key is seen.
        band: where the ranges are known, (low, high): query t sees keys t + low <= s < t + high.
        reach: the most keys that a query sees. In one sequence, n consecutive queries see at
            most n - 1 more between them.
        sloped: whether the range moves from one query to the next.
        level: whether all queries of a sequence have the same range.
        mask_mod, bias_mod, score_mod: `numerics.mods.Mod`s, which apply in this order. The first
            two take the indices alone. Each one's `arrays` have the batch axes in front.
        indices: as in `numerics.pairs.Pairs.of`.
        blocks: as in `BlockMask`, with the batch axes.
        gated: whether JAX will differentiate the functions.
    """

    query: Array
    key: Array
    value: Array
    key_start: Array
    key_end: Array
    scale: float
    heads_first: bool
    unrounded: bool
    needs_residual: bool
    padded: bool
    reach: int
    sloped: bool
    on_cpu: bool
    partitioned: bool
    wanted: frozenset[str]
    bias: Array | None = None
    mask: Array | None = None
    sinks: Array | None = None
    dropout_seeds: Array | None = None
    traced_scale: Array | None = None
    key_scale: Array | None = None
    value_scale: Array | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    band: tuple[int, int] | None = None
    level: bool = False
    saving: bool = False
    indices: tuple[Array, ...] = ()
    mask_mod: Any = None
    mask_arrays: tuple[Array, ...] = ()
    bias_mod: Any = None
    bias_arrays: tuple[Array, ...] = ()
    score_mod: Any = None
    score_arrays: tuple[Array, ...] = ()
    blocks: Array | None = None
    block_size: int = 1
    gated: bool = False

    @property
    def is_tuned(self) -> bool:
        """Whether the work is tiled for a CPU's cache, which the compiler could not shard."""
        return self.on_cpu and not self.partitioned

    @property
    def output_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.unrounded else self.query.dtype

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the logits and accumulators."""
        return accumulation_dtype(self.query.dtype, self.key.dtype, self.value.dtype)

    @property
    def num_queries(self) -> int:
        return self.query.shape[-2 if self.heads_first else -3]

    @property
    def num_keys(self) -> int:
        return self.key.shape[-2 if self.heads_first else -3]

    @property
    def kv_heads(self) -> tuple[int, ...]:
        """The shape of all sequences' key heads: the batch axes, then K."""
        return (*self.query.shape[:-3], self.key.shape[-3 if self.heads_first else -2])

    @property
    def group(self) -> int:
        """The number of query heads per key head."""
        return self.query.shape[-3 if self.heads_first else -2] // self.kv_heads[-1]

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.value.shape[-1])

    @property
    def has_ranges(self) -> bool:
        """Whether some query's range may leave out some key."""
        return (
            self.band is None or self.band[0] > 1 - self.num_queries or self.band[1] < self.num_keys
        )
