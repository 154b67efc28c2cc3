"""Filters a language model's logits, and draws tokens from them."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import arguments, sharding
from jaxops.core.backends import Implementation, Passes
from jaxops.core.casts import rounded
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.reductions.extremes import max_with_index
from jaxops.reference import sampling as reference
from jaxops.xla import sampling as xla


class _Options(NamedTuple):
    """Each broadcasts to the logits' leading axes, or is None."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any


def _layout(logits: Array) -> Layout:
    rows = (*(f"row{axis}" for axis in range(logits.ndim - 1)), None)
    return dict.fromkeys(("logits", "weights", "top_k", "top_p"), rows), [rows]


def _llvm() -> Passes[Any]:
    from jaxops.llvm import sampling

    return sampling.PASSES


_CUTOFF = Op(
    reference.cutoff,
    _layout,
    {"llvm": _llvm, "xla": xla.PASSES},
    hints=frozenset({"most_kept"}),
    broadcasts=True,
)


@accepts_foreign
def filter_logits(
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Applies temperature, top-k, top-p and min-p, setting dropped tokens' logits to -inf.

    The options apply in the order below, as in transformers. Each is a scalar or has one value per
    row, and may be traced. The most likely token is always kept, as is any token tied with the last
    one kept. A row that contains NaN is not filtered, so the NaN propagates.

    Args:
        logits: `[..., V]`.
        temperature: divides the logits. 0 keeps only the first maximum, unscaled.
        top_k: keeps the k largest logits. 0 and -1 keep all.
        top_p: keeps the smallest set of the remaining tokens whose renormalized probability reaches
            this value. 1 keeps all.
        min_p: keeps the tokens whose probability is at least `min_p` times the largest.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `[..., V]` in float32, or in float64 if the logits are.

    Example:
        >>> jaxops.filter_logits(jnp.array([1.0, 3.0, 2.0]), temperature=0.5, top_k=2).tolist()
        [-inf, 6.0, 4.0]
    """
    logits = _read_logits(logits)
    options = _read_options(logits.shape[:-1], temperature, top_k, top_p, min_p)
    return _filter_logits(
        logits, options, most_kept=_most_kept(options), implementation=implementation
    )


@accepts_foreign
def sample(
    key: Array,
    logits: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike | None = None,
    top_p: ArrayLike | None = None,
    min_p: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Draws a token from the softmax of each row of `filter_logits`.

    The random noise is float32, whatever the logits' dtype. As in `argmax`, a row that contains NaN
    returns the index of its first NaN, and a row that is all -inf returns 0.

    Args:
        key: one PRNG key, or an array `[...]` of one key per row. With per-row keys, a row's sample
            does not depend on the rest of the batch.
        logits: `[..., V]`.
        temperature: as in `filter_logits`. 0 is greedy.
        top_k: as in `filter_logits`.
        top_p: as in `filter_logits`.
        min_p: as in `filter_logits`.
        implementation: as in `filter_logits`.

    Returns:
        The token ids, `[...]`.

    Example:
        >>> logits = jnp.array([[1.0, 3.0, 2.0], [9.0, 0.0, 0.0]])
        >>> jaxops.sample(jax.random.key(0), logits, temperature=[0, 1], top_p=0.9).tolist()
        [1, 0]
    """
    logits = _read_logits(logits)
    if logits.shape[-1] == 0:
        raise ValueError(f"logits must have a token to draw, got shape {logits.shape}")
    options = _read_options(logits.shape[:-1], temperature, top_k, top_p, min_p)
    key = _read_key(key, logits.shape[:-1])
    return _sample(
        key, logits, options, most_kept=_most_kept(options), implementation=implementation
    )


def _read_logits(logits: Any) -> Array:
    logits = arguments.as_real(logits, "logits")
    if logits.ndim == 0:
        raise ValueError("logits must have shape [..., V], got a scalar; pass one for each token")
    return logits


def _read_options(
    rows: tuple[int, ...], temperature: Any, top_k: Any, top_p: Any, min_p: Any
) -> _Options:
    options = _Options(
        _read_number(temperature, "temperature", math.inf),
        None if top_k is None else arguments.as_positions(top_k, "top_k", low=-1),
        None if top_p is None else _read_number(top_p, "top_p", 1),
        None if min_p is None else _read_number(min_p, "min_p", 1),
    )
    for name, x in options._asdict().items():
        if x is not None:
            arguments.check_broadcasts_to(x.shape, rows, name, "the logits' leading axes")
    return options


def _most_kept(options: _Options) -> int | None:
    """Bounds a concrete `top_k` that limits every row. Coarse bounds mean few recompilations."""
    top_k = options.top_k
    if not isinstance(top_k, np.ndarray) or top_k.size == 0 or top_k.min() <= 0:
        return None
    return next((bound for bound in (16, 64, 256) if top_k.max() <= bound), None)


def _read_number(x: Any, name: str, most: float) -> Array:
    known = arguments.as_exact(x, name)
    array = arguments.as_real(x, name)
    if isinstance(known, np.ndarray) and not ((known >= 0) & (known <= most)).all():
        bounds = "0 or more" if most == math.inf else f"between 0 and {most}"
        raise ValueError(f"{name} must be {bounds}, got {known}; leave it out for no effect")
    return array


def _read_key(key: Any, rows: tuple[int, ...]) -> Array:
    dtype = getattr(key, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        try:
            key = jax.random.wrap_key_data(key)
        except (TypeError, ValueError, AttributeError):
            raise TypeError(
                f"key must be a PRNG key, got {dtype or type(key).__name__}; "
                "make one with jax.random.key(seed)"
            ) from None
    if key.shape not in ((), rows):
        raise ValueError(
            f"key must be one key, or one for each row, {rows}, got shape {key.shape}; "
            f"use jax.random.split(key, {rows})"
        )
    return key


class _Filtered(NamedTuple):
    """The full-width logits, the mask of those kept, and per-row values of shape `[..., 1]`."""

    logits: Array
    kept: Array
    best: Array
    first: Array  # its position
    temperature: Array  # 1 where it was 0

    def below_best(self) -> Array:
        """Returns the scaled logits minus their maximum, which no temperature can overflow."""
        return _divided(jnp.where(self.logits == self.best, 0, self.logits - self.best), self)


def _divided(x: Array, by: _Filtered) -> Array:
    # Infinities stay infinite at any temperature, and do not contribute to its gradient.
    infinite = jnp.isinf(x)
    return jnp.where(infinite, x, jnp.where(infinite, 0, x) / by.temperature)


def _filter(
    name: str, logits: Array, options: _Options, most_kept: int | None, implementation: Any
) -> _Filtered:
    x = logits.astype(arguments.accumulation_dtype(logits.dtype))
    x = rounded(x, logits.dtype) if jnp.issubdtype(logits.dtype, jnp.floating) else x
    # If XLA computed x twice, the two maxima might differ and the top token be dropped.
    x = lax.optimization_barrier(x)
    size, fixed = x.shape[-1], lax.stop_gradient(x)

    def per_row(option: Any, dtype: Any = x.dtype) -> Any:
        return jnp.expand_dims(option.astype(dtype), (*range(x.ndim - 1 - option.ndim), -1))

    # An explicit request for a kernel applies to the threshold search only. The maximum may have no
    # kernel for this shape.
    plain = None if implementation == "llvm" else implementation
    best, first = max_with_index(fixed, axis=-1, keepdims=True, implementation=plain)
    temperature = per_row(options.temperature)
    greedy = temperature <= 0
    result = _Filtered(x, greedy, best, first, jnp.where(greedy, 1, temperature))
    weights = lax.stop_gradient(jnp.exp(result.below_best()))

    # A greedy row needs no search.
    operands = {"logits": fixed, "weights": weights}
    if options.top_k is not None:
        top_k = per_row(arguments.clamp_positions(options.top_k, 0, size), jnp.int32)
        operands["top_k"] = jnp.where(greedy | (top_k == size), 0, top_k)
    if options.top_p is not None:
        operands["top_p"] = jnp.where(greedy, 1, lax.stop_gradient(per_row(options.top_p)))
    (cutoff,) = run(_CUTOFF, name, operands, implementation, most_kept=most_kept)
    dropped = fixed < cutoff
    if options.min_p is not None:
        dropped |= weights < jnp.minimum(per_row(options.min_p), 1)
    alone = jnp.arange(size, dtype=first.dtype) == first
    return result._replace(kept=jnp.where(greedy, alone, ~dropped | jnp.isnan(best)))


@compiled
def _filter_logits(
    logits: Array,
    options: _Options,
    *,
    most_kept: int | None,
    implementation: Implementation | None,
) -> Array:
    if logits.shape[-1] == 0:
        return logits.astype(arguments.accumulation_dtype(logits.dtype))
    result = _filter("filter_logits", logits, options, most_kept, implementation)
    return jnp.where(
        result.kept, _divided(jnp.where(result.kept, result.logits, 0), result), -jnp.inf
    )


@compiled
def _sample(
    key: Array,
    logits: Array,
    options: _Options,
    *,
    most_kept: int | None,
    implementation: Implementation | None,
) -> Array:
    logits, options = lax.stop_gradient((logits, options))
    result = _filter("sample", logits, options, most_kept, implementation)
    labels = tuple(f"axis{i}" for i in range(logits.ndim - 1))
    signature = sharding.Signature(((*labels, None), labels[: key.ndim]), (labels,))
    scaled = jnp.where(result.kept, result.below_best(), -jnp.inf)
    (tokens,) = sharding.with_inferred_shardings(_draw, signature, (scaled, key))
    # If the maximum is NaN or -inf there is nothing to sample from, so `argmax` decides.
    first = result.first[..., 0]
    return jnp.where(result.best[..., 0] > -jnp.inf, tokens.astype(first.dtype), first)


def _draw(logits: Array, key: Array) -> tuple[Array]:
    """Samples a block by its total probability, then a token in it. Logits must be at most 0.

    Standard Gumbel noise is at most 16.6, so it never picks a token further than that below the
    maximum. Noise with an accurate tail costs twice as much, so it is drawn only for these two
    short axes.
    """
    *rows, size = logits.shape
    length = 2 ** (size.bit_length() // 2) if isinstance(size, int) else 1
    logits = jnp.pad(logits, [(0, 0)] * len(rows) + [(0, -size % length)], constant_values=-jnp.inf)
    blocks = logits.reshape(*rows, logits.shape[-1] // length, length)
    count = blocks.shape[-2]

    def gumbel(key: Array) -> Array:
        return jax.random.gumbel(key, (*rows[rank:], count + length), jnp.float32, mode="high")

    for _ in range(rank := key.ndim):
        gumbel = jax.vmap(gumbel)
    noise = gumbel(key)
    block = (jnp.log(jnp.exp(blocks).sum(-1)) + noise[..., :count]).argmax(-1)
    within = jnp.take_along_axis(blocks, block[..., None, None], -2, mode="clip")[..., 0, :]
    return (block * length + (within + noise[..., count:]).argmax(-1),)
