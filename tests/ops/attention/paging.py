"""Scatters sequences over a pool that is otherwise NaN, and attends to each alone in float64."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from tests.ops.attention import oracle


@dataclasses.dataclass
class Case:
    """`queries` is one number for a plain batch, and one for each sequence for a packed one."""

    lengths: tuple
    queries: object = 1
    page: int = 16
    heads: tuple = (4, 2)
    sizes: tuple = (16, 16)
    dtype: str = "float32"
    stored: str | None = None
    scale_shape: tuple | None = None  # With None for each axis that is whole.
    padding: tuple = (0, 0)  # A packed batch's rows before and after its sequences.
    sinks: bool = False
    missing: tuple = ()  # The sequence, the place in its table, and what stands there.
    options: dict = dataclasses.field(default_factory=dict)

    def draw(self, rng):
        """Returns the arguments, the array keywords, and the output and log-sum-exp to expect."""
        lengths, packed = np.array(self.lengths), np.ndim(self.queries) > 0
        counts = np.broadcast_to(self.queries, lengths.shape)
        needed = -(-lengths // self.page)
        pool = needed.sum() + 3
        table = np.full((len(lengths), needed.max() + 2), -1)
        table[np.arange(table.shape[1]) < needed[:, None]] = rng.permutation(pool)[: needed.sum()]
        table[:, -1] = 10**6

        starts = self.padding[0] + np.cumsum([0, *counts])
        shape = (starts[-1] + self.padding[1], self.heads[0])
        query = rng.normal(size=(*shape, self.sizes[0])).astype(jnp.dtype(self.dtype))
        query[: starts[0]] = query[starts[-1] :] = np.nan
        keywords = {"query_starts": starts} if packed else {}
        if self.sinks:
            keywords["sinks"] = rng.normal(size=self.heads[0]).astype(np.float32)
        seen = np.zeros((pool, self.page), bool)
        (keys, key_scale), (values, value_scale) = (self._pool(rng, pool, n) for n in self.sizes)

        out = np.zeros((*shape, self.sizes[1]))
        lse = np.full(shape, -np.inf) if not self.sinks else np.zeros(shape) + keywords["sinks"]
        for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
            position = np.arange(length)
            place = table[b, position // self.page], position % self.page
            options = {"is_causal": True, "query_offset": length - count, **self.options}
            lost = [i for sequence, i, _ in self.missing if sequence == b]
            options["mask"] = ~np.isin(position // self.page, lost)
            seen[place] = oracle.visibility((1, count, length), options).any((0, 1))
            true = (
                x[place].astype(float) * np.broadcast_to(scale, x.shape[:3])[place][..., None]
                for x, scale in ((keys, key_scale), (values, value_scale))
            )
            rows = slice(*starts[b : b + 2])
            out[rows], lse[rows] = oracle.attention(
                query[rows],
                *true,
                None,
                keywords.get("sinks"),
                xp=np,
                return_residual=True,
                **options,
            )

        for b, i, entry in self.missing:
            table[b, i] = entry
        for x in (keys, values, key_scale, value_scale):
            if np.shape(x)[:2] == seen.shape and x.dtype != np.int8:
                x[~seen] = np.nan
        if self.scale_shape is not None:
            keywords |= {"key_scale": key_scale, "value_scale": value_scale}
        if not packed:
            query, out, lse = (x.reshape(len(lengths), -1, *x.shape[1:]) for x in (query, out, lse))
        return (query, keys, values, table, lengths), keywords, (out, lse)

    def _pool(self, rng, pool, size):
        shape, spread = (pool, self.page, self.heads[1]), 30 if self.stored == "int8" else 1
        x = (rng.normal(size=(*shape, size)).clip(-4, 4) * spread).astype(
            jnp.dtype(self.stored or self.dtype)
        )
        if self.scale_shape is None:
            return x, 1.0
        own = [n or whole for n, whole in zip(self.scale_shape[::-1], shape[::-1], strict=False)]
        return x, np.asarray(rng.uniform(0.5, 2, own[::-1]) / spread, np.float32)


PER_VECTOR = (None, None, None)
