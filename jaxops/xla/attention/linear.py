"""Linear attention in chunks, by matmuls. The backward pass keeps one state for each chunk.

Within a chunk, arrays are `[..., K, G, C, features]`: key heads, the value heads of each, and
steps. Every decay is the exponential of a sum of log decays, never of a difference of two sums. So
nothing overflows, and a strong decay costs its neighbours no accuracy.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.core.casts import nan_unless
from jaxops.core.sharding import vary_like

# With a decay for each row of the state, a chunk's own matmuls cost log2(chunk) times as much.
_CHUNK, _CHUNK_FOR_ROWS = 64, 32
# Its exponential is 0 in float64 too. Unlike -inf, it can be multiplied by 0.
_FORGET = -1e4
_exact_matmul = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


class Call(NamedTuple):
    """`ops.attention.linear` defines the fields."""

    query: Array
    key: Array
    value: Array
    scale: float
    dtype: Any
    state_dtype: Any
    log_decay: Array | None = None
    beta: Array | None = None
    state: Array | None = None
    lengths: Array | None = None
    resets: Array | None = None


class _Decays(NamedTuple):
    """The decay of a chunk's initial state to each step, and of each update to the chunk's end.

    `scores(x)[i, j]` is `x[i]` times key j, decayed from step j to i. It is 0 for j > i.
    """

    since_start: Array
    until_end: Array
    scores: Callable[[Array], Array]


def unsupported_reason(call: Call) -> str | None:
    """Returns why the scan should run instead, or None."""
    if jax.export.is_symbolic_dim(steps := call.query.shape[-3]):
        return "chunks cannot be chosen for a symbolic length"
    if steps == 1 or 0 in (*call.query.shape, *call.value.shape):
        return "the formula is as fast for one step or none"
    return None


def forward(call: Call) -> tuple[Array, Array]:
    """Returns the output and the last state."""
    return _in_chunks(call) if call.resets is None else _packed(call, call.resets)


def _packed(call: Call, resets: Array) -> tuple[Array, Array]:
    """Runs packed segments, keeping a matmul from spreading NaN between them.

    Non-finite inputs are zeroed first, and the results that they affect are set to NaN afterwards.
    """
    times, heads = jnp.arange(call.query.shape[-3], dtype=jnp.int32)[:, None], call.value.shape[-2]
    valid = times < (len(times) if call.lengths is None else call.lengths[..., None, None])
    clean: dict[str, Any] = {}
    broken: dict[str, Array] = {}
    for name in ("query", "key", "value", "log_decay", "beta", "state"):
        if (x := getattr(call, name)) is not None:
            sound = x < jnp.inf if name == "log_decay" else jnp.isfinite(x)
            clean[name] = jnp.where(sound, x, 0)
            flags = ~sound.all({"beta": (), "state": (-2, -1)}.get(name, -1))
            broken[name] = jnp.repeat(flags, heads // flags.shape[-1], -1)
    output, state = _in_chunks(call._replace(**clean))

    def latest(flags: Array, before: Any) -> Array:
        steps = jnp.where(flags & valid, times, before)
        return lax.cummax(steps, steps.ndim - 2)

    at_start = jnp.where(broken.pop("state")[..., None, :], -1, -2) if "state" in broken else -2
    own = broken.pop("query")
    spoiled = latest(functools.reduce(jnp.logical_or, broken.values()), at_start)
    spoiled = spoiled >= latest(resets[..., None], -1)
    output = nan_unless(~((spoiled | own) & valid)[..., None], output)
    return output, nan_unless(~spoiled[..., -1, :, None, None], state)


def _in_chunks(call: Call) -> tuple[Array, Array]:
    *batch, steps, key_heads, size = call.query.shape
    heads, value_size = call.value.shape[-2:]
    by_row = call.log_decay is not None and call.log_decay.shape[-1] != 1
    length = min(_CHUNK_FOR_ROWS if by_row else _CHUNK, 1 << max(steps - 1, 1).bit_length())
    count, time = -(-steps // length), len(batch)

    def chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, count * length - steps if a == time else 0) for a in range(x.ndim)])
        x = x.reshape(*x.shape[:time], count, length, *x.shape[time + 1 :])
        return jnp.moveaxis(x, time, 0)

    def step(state: Array, inputs: Any) -> tuple[Array, Array]:
        first, resets, arrays = inputs
        limit = steps if call.lengths is None else call.lengths[..., None]
        valid = (first + jnp.arange(length, dtype=jnp.int32) < limit)[..., None, None, :, None]

        def read(x: Array) -> Array:
            x = x.reshape(*x.shape[:-2], key_heads, x.shape[-2] // key_heads, x.shape[-1])
            return jnp.where(valid, jnp.moveaxis(x, -4, -2).astype(state.dtype), 0)

        query, key, value, log_decay, beta = jax.tree.map(read, arrays)
        if log_decay is None:
            log_decay = jnp.zeros((length, 1), state.dtype)
        if resets is not None:
            log_decay = jnp.where(resets[..., None, None, :, None], _FORGET, log_decay)
        new, output = _chunk(state, query, key, value, jnp.maximum(log_decay, _FORGET), beta)
        output = jnp.moveaxis(jnp.where(valid, call.scale * output, 0), -2, -4).astype(call.dtype)
        return jnp.where(valid[..., :1, :], new, state), lax.collapse(output, -3, -1)

    shape = *batch, heads, size, value_size
    state = jnp.zeros((), call.state_dtype) if call.state is None else call.state
    state = jnp.broadcast_to(state, shape).reshape(
        *batch, key_heads, heads // key_heads, *shape[-2:]
    )
    beta = None if call.beta is None else call.beta[..., None]
    arrays = call.resets, (call.query, call.key, call.value, call.log_decay, beta)
    state, output = lax.scan(
        jax.checkpoint(step, prevent_cse=False),
        vary_like(state, call.query),
        (length * jnp.arange(count, dtype=jnp.int32), *jax.tree.map(chunks, arrays)),
    )
    output = lax.collapse(jnp.moveaxis(output, 0, time), time, time + 2)
    return output[..., :steps, :, :], state.reshape(shape)


def _chunk(
    state: Array, query: Array, key: Array, value: Array, log_decay: Array, beta: Array | None
) -> tuple[Array, Array]:
    """Returns the state after a chunk, and its unscaled outputs."""
    decays = (_decays_by_head if log_decay.shape[-1] == 1 else _decays_by_row)(key, log_decay)
    if beta is not None:  # Each update corrects the earlier ones, which is a triangular system.
        errors = beta * (value - (key * decays.since_start) @ state)
        value = _inverse(jnp.tril(beta * decays.scores(key), -1)) @ errors
    output = (query * decays.since_start) @ state + decays.scores(query) @ value
    return decays.since_start[..., -1, :, None] * state + (
        key * decays.until_end
    ).mT @ value, output


def _decays_by_head(key: Array, log_decay: Array) -> _Decays:
    so_far = np.tri(key.shape[-2], dtype=key.dtype)
    between = jnp.tril(jnp.exp(_exact_matmul(so_far, log_decay * np.tril(so_far, -1))))
    since_start = jnp.exp(_exact_matmul(so_far, log_decay))
    return _Decays(since_start, between[..., -1, :, None], lambda x: (x @ key.mT) * between)


def _decays_by_row(key: Array, log_decay: Array) -> _Decays:
    """Splits each pair's decay at a step between the two, so that both factors are at most 1.

    That step is the middle of the smallest aligned block that holds both. One matmul serves all
    the blocks of a size.
    """
    length = key.shape[-2]
    i, t = np.indices((length, length))
    halves = _halves(length)
    to_middle = [(i // n == t // n) & np.where(i & n, t <= i, t > i) for n in halves]
    sums = np.stack([t <= i, t > i, *to_middle]).astype(key.dtype)
    factors = jnp.exp(_exact_matmul(sums, log_decay[..., None, :, :]))
    split, pairs = factors[..., 2:, :, :], np.stack([_across(length, n) for n in halves])
    keys = key[..., None, :, :] * split

    def scores(x: Array) -> Array:
        apart = jnp.where(pairs, (x[..., None, :, :] * split) @ keys.mT, 0).sum(-3)
        return jnp.where(i == t, (x * key).sum(-1, keepdims=True), apart)

    return _Decays(factors[..., 0, :, :], factors[..., 1, :, :], scores)


def _halves(length: int) -> list[int]:
    return [1 << level for level in range(length.bit_length() - 1)]


def _across(length: int, half: int) -> Any:
    """Flags the pairs with i in the second half of an aligned block, and j in its first."""
    i, j = np.indices((length, length)) // half
    return (i == j + 1) & (i % 2 == 1)


@jax.custom_jvp
def _inverse(lower: Array) -> Array:
    """Inverts the identity plus a strictly lower triangle, in diagonal blocks that double.

    The cheaper product of the factors `1 + lower ** 2 ** n` cancels catastrophically when keys
    repeat.
    """
    length = lower.shape[-1]
    inverse = jnp.eye(length, dtype=lower.dtype) - jnp.where(_across(length, 1), lower, 0)
    for half in _halves(length)[1:]:
        corner = jnp.where(_across(length, half), lower, 0)
        inverse -= _exact_matmul(inverse, _exact_matmul(corner, inverse))
    return inverse


@_inverse.defjvp
def _(primals: Any, tangents: Any) -> tuple[Array, Array]:
    inverse = _inverse(*primals)
    return inverse, -_exact_matmul(inverse, _exact_matmul(tangents[0], inverse))


PASSES = Passes(
    Call, forward, unsupported_reason=unsupported_reason, differentiable_forward=forward
)
