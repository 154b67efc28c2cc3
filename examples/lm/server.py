"""Runs the steps that a `Scheduler` plans, on a paged cache, in a few compiled programs."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from examples.lm.checkpoints import Model
from examples.lm.models import Network, Weights
from examples.lm.scheduler import Request, Scheduler

# One layer's pools, by the names of `paged_attention`'s arguments.
Cache = dict[str, Array]
# With so few rows, a layer takes little longer than a call from Python. So a call runs several.
_FEW_ROWS, _MOST_LAYERS = 4, 6


class _Batch(NamedTuple):
    """One step. The first three have a number for each row, and the rest for each request."""

    tokens: Any
    positions: Any
    slots: Any
    table: Any
    lengths: Any
    starts: Any
    seeds: Any  # [B, 2]: the request's, and the number of the token to draw
    sampling: dict[str, Any]


@functools.partial(jax.jit, static_argnums=0)
def _embed(network: Network, w: Weights, batch: _Batch) -> Array:
    return network.embed(w, batch.tokens[None], batch.positions[None])


def _layer(network: Network, w: Weights, x: Array, cache: Cache, batch: _Batch) -> Array:
    def attend(query: Array, key: Array, value: Array, scale: Array | None) -> Array:
        new = {"key_pages": key[0], "value_pages": value[0]}
        for name in ("key", "value") if "key_scale" in cache else ():
            pages = f"{name}_pages"
            new[pages], new[f"{name}_scale"] = jaxops.quantize(new[pages], cache[pages].dtype)
        for name, update in new.items():
            cache[name] = jaxops.write_pages(cache[name], update, batch.slots)
        return jaxops.paged_attention(
            query[0],
            cache["key_pages"],
            cache["value_pages"],
            batch.table,
            batch.lengths,
            query_starts=batch.starts,
            scale=scale,
            key_scale=cache.get("key_scale"),
            value_scale=cache.get("value_scale"),
        )[None]

    return network.layer(w, x, batch.positions[None], attend)


# All layers share one program for each size of step, and each updates its own pools in place.
@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def _layers(
    network: Network, layers: list[Weights], x: Array, caches: list[Cache], batch: _Batch
) -> tuple[Array, list[Cache]]:
    for w, cache in zip(layers, caches, strict=True):
        x = _layer(network, w, x, cache, batch)
    return x, caches


@functools.partial(jax.jit, static_argnums=(0, 1))
def _choose(network: Network, samples: bool, w: Weights, x: Array, batch: _Batch) -> Array:
    logits = network.logits(w, x[0, batch.starts[1:] - 1])
    if not samples:  # The same tokens, with no noise to draw.
        return jaxops.argmax(logits, axis=-1)
    keys = jax.vmap(lambda pair: jax.random.fold_in(jax.random.key(pair[0]), pair[1]))(batch.seeds)
    return jaxops.sample(keys, logits, **batch.sampling)


class Server:
    """A model, its pools of pages, and their scheduler. A cache of 8 bits gets scales."""

    def __init__(
        self, model: Model, pages: int, page_size: int = 16, batch: int = 16, dtype: Any = "float32"
    ) -> None:
        self.model, self.scheduler = model, Scheduler(pages, page_size, batch, model.context)
        shape = (pages, page_size, model.network.key_heads, model.network.head_size)
        pools: dict[str, Any] = dict.fromkeys(("key_pages", "value_pages"), (shape, dtype))
        if jnp.dtype(dtype).itemsize == 1:
            pools |= dict.fromkeys(("key_scale", "value_scale"), (shape[:-1], "float32"))
        self.caches = [
            {name: jax.device_put(np.zeros(x, jnp.dtype(t))) for name, (x, t) in pools.items()}
            for _ in model.layers
        ]

    @property
    def page_bytes(self) -> int:
        """What one page takes, over all layers."""
        return sum(x.nbytes for x in jax.tree.leaves(self.caches)) // self.scheduler.pages

    def warm_up(self, samples: bool = False) -> None:
        """Compiles every program, by steps that hold nothing but padding."""
        for rows in self.scheduler.sizes:
            for each in {False, samples}:
                self._step(rows, [], each)

    def serve(self, requests: Sequence[Request]) -> Iterator[None]:
        """Serves until all requests are done, and yields after each step. More may be submitted."""
        for request in requests:
            self.scheduler.submit(request)
        while self.scheduler.running or self.scheduler.waiting:
            rows, work = self.scheduler.plan()
            tokens = self._step(rows, work, any(request.temperature for request, _ in work))
            for (request, count), token in zip(work, tokens, strict=False):
                request.written += count
                if not request.unread:
                    request.output.append(token)
                    if token in self.model.end_tokens or len(request.output) == request.most_tokens:
                        self.scheduler.finish(request)
            yield

    def _step(self, rows: int, work: Sequence[tuple[Request, int]], samples: bool) -> list[int]:
        model, batch = self.model, jax.device_put(self._pack(rows, work))
        x = _embed(model.network, model.weights, batch)
        count, most = len(model.layers), _MOST_LAYERS if rows <= _FEW_ROWS else 1
        length = max(n for n in range(1, most + 1) if count % n == 0)
        for run in (slice(first, first + length) for first in range(0, count, length)):
            layers, caches = model.layers[run], self.caches[run]
            x, self.caches[run] = _layers(model.network, layers, x, caches, batch)
        return _choose(model.network, samples, model.weights, x, batch).tolist()

    def _pack(self, rows: int, work: Sequence[tuple[Request, int]]) -> _Batch:
        limits, size = self.scheduler, self.scheduler.page_size
        requests = min(rows, limits.batch)
        tokens, positions = np.zeros((2, rows), np.int32)
        slots, starts = np.full_like(tokens, -1), np.zeros(requests + 1, np.int32)
        table = np.zeros((requests, min(limits.pages, -(-limits.context // size))), np.int32)
        lengths, seeds = np.zeros(requests, np.int32), np.zeros((requests, 2), np.uint32)
        sampling: dict[str, Any] = {"top_k": np.zeros_like(lengths)}
        sampling |= {x: np.zeros(requests, np.float32) for x in ("temperature", "top_p", "min_p")}
        for i, (request, count) in enumerate(work):
            starts[i + 1 :], lengths[i] = starts[i] + count, request.written + count
            own, at = slice(starts[i], starts[i + 1]), np.arange(request.written, lengths[i])
            table[i, : len(request.pages)] = request.pages
            tokens[own], positions[own] = request.unread[:count], at
            slots[own] = table[i, at // size] * size + at % size
            seeds[i] = request.seed % 2**32, len(request.output)
            for name, values in sampling.items():
                values[i] = getattr(request, name)
        return _Batch(tokens, positions, slots, table, lengths, starts, seeds, sampling)
