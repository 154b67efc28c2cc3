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
    """Returns the logits over the temperature, with -inf for each token that is dropped.

    The options apply in the order below, which is transformers'. Each is a scalar or has one
    value for each row, traced or not. The best token is always kept, and so are any that tie with
    the last one kept. A row that holds a NaN is not filtered, so the NaN shows.

    Args:
        logits: `[..., V]`.
        temperature: divides the logits. 0 keeps the first largest alone, undivided.
        top_k: keeps this many of the largest. 0 and -1 keep all.
        top_p: keeps the fewest of those whose probability, renormalized, reaches this. 1 keeps all.
        min_p: keeps those that are at least this many times as likely as the best.
        implementation: the back end to use; by default the fastest that can take the call.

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

    The noise is float32 whatever the logits' type. As in `argmax`, a row that holds a NaN gives
    its first one, and a row of -inf gives 0.

    Args:
        key: one PRNG key, or `[...]`, one for each row. A row's draw then does not depend on the
            rest of the batch.
        logits: `[..., V]`.
        temperature: as in `filter_logits`. 0 is greedy.
        top_k: likewise.
        top_p: likewise.
        min_p: likewise.
        implementation: likewise.

    Returns:
        The tokens' numbers, `[...]`.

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
    """Bounds a `top_k` that is known and limits every row. Few bounds mean few compilations."""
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
    """The logits at full width, which of them are kept, and each row's `[..., 1]` of the rest."""

    logits: Array
    kept: Array
    best: Array
    first: Array  # its position
    temperature: Array  # 1 where it was 0

    def below_best(self) -> Array:
        """Returns the scaled logits less their maximum. No temperature makes these overflow."""
        return _divided(jnp.where(self.logits == self.best, 0, self.logits - self.best), self)


def _divided(x: Array, by: _Filtered) -> Array:
    infinite = jnp.isinf(x)  # They stay so at any temperature, and have no share in its gradient.
    return jnp.where(infinite, x, jnp.where(infinite, 0, x) / by.temperature)


def _filter(
    name: str, logits: Array, options: _Options, most_kept: int | None, implementation: Any
) -> _Filtered:
    x = logits.astype(arguments.accumulation_dtype(logits.dtype))
    x = rounded(x, logits.dtype) if jnp.issubdtype(logits.dtype, jnp.floating) else x
    x = lax.optimization_barrier(x)  # Were XLA to compute it twice, the best might not be kept.
    size, fixed = x.shape[-1], lax.stop_gradient(x)

    def per_row(option: Any, dtype: Any = x.dtype) -> Any:
        return jnp.expand_dims(option.astype(dtype), (*range(x.ndim - 1 - option.ndim), -1))

    # A kernel that is asked for is the search's. The maximum may have none for this shape.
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
    # A best of NaN or -inf leaves nothing to draw from, and `argmax` decides.
    first = result.first[..., 0]
    return jnp.where(result.best[..., 0] > -jnp.inf, tokens.astype(first.dtype), first)


def _draw(logits: Array, key: Array) -> tuple[Array]:
    """Draws a block by its total, and then a token in it. No logit is above 0.

    The usual Gumbel noise ends at 16.6, and never picks a token further below the best. Noise that
    reaches the tail costs twice as much, so it is drawn for these two short axes alone.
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
