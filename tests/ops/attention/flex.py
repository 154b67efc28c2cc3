"""Calls of `flex_attention`, and their results from whole matrices in float64."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.ops.attention.oracle import visibility
from tests.support import as_float64, assert_close, quick_jit

HEADS, BUCKETS = 4, 9


@dataclasses.dataclass(frozen=True)
class Case:
    """The functions also take a table `[HEADS, BUCKETS]`. They work on whole grids of indices."""

    score: Callable | None = None
    mask: Callable | None = None
    options: dict = dataclasses.field(default_factory=dict)
    learnt: bool = True  # whether the table gets a gradient

    def functions(self, table):
        pairs = {"score_mod": self.score, "mask_mod": self.mask}
        return {name: functools.partial(f, jnp.asarray(table)) for name, f in pairs.items() if f}

    def ours(self, query, key, value, table, **keywords):
        functions = self.functions(table if self.learnt else jax.lax.stop_gradient(table))
        options = self.options | keywords
        return jaxops.flex_attention(
            query, key, value, **functions, **options, return_residual=True
        )

    def expected(self, query, key, value, table):
        table, options = table if self.learnt else jax.lax.stop_gradient(table), self.options
        key, value = (jnp.repeat(x, HEADS // x.shape[2], 2) for x in (key, value))
        logits = jnp.einsum("btnh,bsnh->bnts", query, key) / query.shape[-1] ** 0.5
        if cap := options.get("logits_soft_cap"):
            logits = cap * jnp.tanh(logits / cap)
        logits += options.get("bias", 0)
        b, h, q, k = map(jnp.asarray, np.indices(logits.shape))
        q += np.reshape(options.get("query_offset", 0), (-1, 1, 1, 1))
        seen = visibility(logits.shape, options)
        if self.mask:
            seen &= self.mask(table, b, h, q, k)
        if self.score:  # Hidden pairs are replaced by one on which every function is smooth.
            logits = self.score(table, logits, b, h, q * seen, k * seen)
        sink = jnp.asarray(options.get("sinks", [-np.inf]))[:, None, None]
        sink = jnp.broadcast_to(sink, (*logits.shape[:-1], 1))
        logits = jnp.concatenate([jnp.where(seen, logits, -np.inf), sink], -1)
        empty = (logits == -np.inf).all(-1, keepdims=True)
        logits = jnp.where(empty, 0, logits)
        weights = jnp.where(empty, 0, jax.nn.softmax(logits))[..., :-1]
        lse = jnp.where(empty[..., 0], -np.inf, jax.nn.logsumexp(logits, -1))
        return jnp.einsum("bnts,bsnh->btnh", weights, value), lse.swapaxes(1, 2)


def alibi(table, score, b, h, q, k):
    return score - 2 ** (-8 * (h + 1) / HEADS) * abs(q - k) * jnp.exp(table)[h, 0]


def relative(table, score, b, h, q, k):
    return score + table[h, jnp.clip((k - q) // 7 + 4, 0, BUCKETS - 1)]


def logarithm(table, score, b, h, q, k):
    """It is NaN on the pairs that causality hides."""
    return score + table[0, 0] * jnp.log(q - k + 1.0)


def squashed(table, score, b, h, q, k):
    """It is no bias, and NaN on those pairs."""
    return jnp.tanh(score * table[h, b]) * jnp.sqrt(q - k + 4.0) / 4 + jax.nn.softplus(score)


def hiding(table, score, b, h, q, k):
    return jnp.where((k < 100 + 50 * b) & (q % 5 > 0), score * table[h, 1], -jnp.inf)


def window_and_start(table, b, h, q, k):
    return (k <= q) & ((q - k < 70) | (k < 20))


def documents(table, b, h, q, k):
    ids = jnp.arange(1024) // jnp.array([[150], [37]])
    return (ids[b, q] == ids[b, k]) & (q != 5)


def by_head(table, b, h, q, k):
    return (k // 128 + h) % 3 == q // 200


def fixed(*functions, **options):
    return Case(*functions, options=options, learnt=False)


CASES = {
    "alibi": fixed(alibi, None, is_causal=True, query_offset=0),
    "relative": Case(relative),
    "logarithm": Case(logarithm, None, {"is_causal": True, "query_offset": 0}),
    "squashed": Case(squashed, window_and_start, {"logits_soft_cap": 3.0}),
    "squashed, fixed": fixed(squashed, None, local_window_size=(90, 0), query_offset=[0, 9]),
    "hiding": fixed(hiding, None, sinks=np.float32([0, 1, -1, 2])),
    "window and start": fixed(None, window_and_start),
    "documents": fixed(relative, documents, key_value_seq_lengths=[200, 131]),
    "by head": fixed(None, by_head, query_offset=[3, 140]),
    "nothing": fixed(None, lambda table, b, h, q, k: False),
}


def draw(rng, queries, keys, size=8, dtype="float32", key_heads=2):
    shapes = [(2, queries, HEADS, size), *[(2, keys, key_heads, size)] * 2]
    table = rng.normal(size=(HEADS, BUCKETS)).astype("f") / 2
    return *(rng.normal(size=s).astype(jnp.dtype(dtype)) for s in shapes), table


def with_gradients(function, *arrays):
    results, pull = jax.vjp(lambda *xs: tuple(function(*xs)), *arrays)
    weights = (jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in results)
    return results, pull(tuple(weights))


def check(case, arrays, poisoned=None, **keywords):
    """Compares results and gradients. `poisoned` has NaN in the padding of `arrays`."""
    ours = functools.partial(case.ours, **keywords)
    actual = quick_jit(functools.partial(with_gradients, ours))(*poisoned or arrays)
    with jax.enable_x64(True):
        wide = map(as_float64, arrays)
        expected = quick_jit(functools.partial(with_gradients, case.expected))(*wide)
    assert_close(actual, expected, arrays[0].dtype)


def with_nan_in_padding(query, key, value, table):
    """Is for the functions that hide what `hiding` does."""
    query, key, value = (x.copy() for x in (query, key, value))
    query[:, ::5] = key[0, 100:] = value[0, 100:] = value[1, 150:] = np.nan
    return query, key, value, table


PADDED = {
    "score": fixed(hiding),
    "bias": fixed(lambda t, score, *pair: score + hiding(t, 1.0, *pair)),
    "score and bias": fixed(lambda t, score, *pair: jnp.tanh(score) + hiding(t, 1.0, *pair)),
    "mask": fixed(None, lambda t, *pair: hiding(t, 1.0, *pair) > -jnp.inf),
}
