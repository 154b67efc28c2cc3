"""Calls of attention that every implementation must get right, and the checks on them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.ops.attention import oracle
from tests.support import assert_close, quick_jit

DIFFERENTIABLE = ("query", "key", "value", "bias", "sinks")


@dataclasses.dataclass
class Case:
    """Differentiable arrays by name, and the other keywords of the call."""

    arrays: dict
    options: dict

    def ours(self, implementation):
        def call(*arrays):
            named = dict(zip(self.arrays, arrays, strict=True))
            return jaxops.dot_product_attention(
                **named, **self.options, implementation=implementation
            )

        return call

    def oracle(self, *arrays):
        return oracle.attention(**dict(zip(self.arrays, arrays, strict=True)), **self.options)

    def padding(self):
        """Returns where query and key are padding, shaped to broadcast against each."""
        q, k, v = (self.arrays[name] for name in DIFFERENTIABLE[:3])
        swap = (lambda x: x) if self.options.get("heads_first") else lambda x: x.swapaxes(-2, -3)
        q, k = swap(q), swap(k)
        batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        seen = oracle.visibility((*batch, *q.shape[-3:-1], k.shape[-2]), self.options)
        seen &= np.asarray(self.arrays.get("bias", 0), np.float64) != -np.inf
        keys = seen.reshape(*batch, k.shape[-3], -1, k.shape[-2]).any(-2)
        return swap(~seen.any(-1)[..., None]), swap(~keys[..., None])


def make_case(batch, t, s, heads, key_heads, size, dtype, *, value_size=None, seed=0, **options):
    """Draws the arrays. `bias` and `mask` are given as shapes, `sinks` as a flag."""
    rng = np.random.default_rng(seed)
    key_batch, key_dtype = options.pop("key_batch", batch), options.pop("key_dtype", dtype)

    def draw(batch, length, heads, size, dtype):
        axes = (heads, length) if options.get("heads_first") else (length, heads)
        return rng.normal(size=(*batch, *axes, size)).astype(dtype)

    arrays = {
        "query": draw(batch, t, heads, size, dtype),
        "key": draw(key_batch, s, key_heads, size, key_dtype),
        "value": draw(key_batch, s, key_heads, value_size or size, key_dtype),
    }
    wide = jnp.promote_types(dtype, np.float32)
    if (shape := options.pop("bias", None)) is not None:
        arrays["bias"] = np.where(rng.random(shape) < 0.1, -np.inf, rng.normal(size=shape))
        arrays["bias"] = arrays["bias"].astype(wide)
    if options.pop("sinks", False):
        arrays["sinks"] = rng.normal(size=heads).astype(wide)
    if "mask" in options:
        options["mask"] = rng.random(options["mask"]) < 0.7
    return Case(arrays, options)


def named_cases(t, s, size, dtype):
    """Returns calls that between them use every option but dropout. Needs 8 <= t < s."""
    rng = np.random.default_rng(1)

    def case(batch, t, s, heads, key_heads, **options):
        return lambda: make_case(batch, t, s, heads, key_heads, size, dtype, **options)

    start = rng.integers(-2, s, (2, t))
    return {
        "plain": case((), t, s, 2, 2),
        "causal_grouped": case((1,), t, t, 4, 2, is_causal=True),
        "window_heads_first": case(
            (1,), s, s, 2, 1, local_window_size=(t // 3, 2), heads_first=True, scale=0.3
        ),
        "lengths_residual": case(
            (3,),
            t,
            s,
            1,
            1,
            query_seq_lengths=np.array([t - 3, t, 2]),
            key_value_seq_lengths=np.array([s // 2, 0, s], np.uint16),
            return_residual=True,
        ),
        "left_padded_offset": case(
            (2,),
            t,
            s,
            2,
            1,
            is_causal=True,
            query_offset=np.array([s - t, 1]),
            key_start=np.array([[3], [t // 2]]),
            value_size=size // 2,
        ),
        "scattered_ranges": case(
            (2,), t, s, 1, 1, key_start=start, key_end=start + rng.integers(0, 4, (2, t))
        ),
        "segments": case(
            (1,), t, t, 2, 2, segment_ids=(np.arange(t)[None] * 3 // t) % 2, is_causal=True
        ),
        "bias_mask_cap": case(
            (2,), t, s, 2, 1, bias=(1, 2, t, s), mask=(2, 1, 1, s), logits_soft_cap=2.0
        ),
        "sinks_residual": case(
            (1,), t, t, 2, 1, sinks=True, return_residual=True, mask=(2, t, 1), is_causal=True
        ),
        "beams": case((2, 2), 3, s, 2, 1, key_batch=(2, 1), bias=(2, 1, 1, 1, s)),
        "decode": case(
            (2,), 1, s, 4, 2, is_causal=True, query_offset=np.array([s // 3, s - 1], np.int16)
        ),
    }


def check_case(case, implementation, without_gradient=()):
    """Checks results and gradients against the oracle's, with NaN in all padding."""
    names = list(case.arrays)
    moving = [i for i, name in enumerate(names) if name not in without_gradient]
    dead_queries, dead_keys = case.padding()

    def spoiled(x, dead):
        # An array that sequences share is padding only where it is so for all of them.
        dead = dead.all(tuple(i for i, n in enumerate(x.shape) if n == 1), keepdims=True)
        return np.where(dead, np.array(np.nan, x.dtype), x)

    def with_gradients(function, arrays, cotangents):
        def of_moving(*xs):
            given = dict(zip(moving, xs, strict=True))
            return jax.tree.leaves(function(*(given.get(i, x) for i, x in enumerate(arrays))))

        results, pull = jax.vjp(of_moving, *(arrays[i] for i in moving))
        return results, pull([c.astype(y.dtype) for c, y in zip(cotangents, results, strict=False)])

    clean = list(case.arrays.values())
    dirty = [*map(spoiled, clean, (dead_queries, dead_keys, dead_keys)), *clean[3:]]
    rng, dtype = np.random.default_rng(2), clean[0].dtype
    d_out = rng.normal(size=(*dead_queries.shape[:-1], clean[2].shape[-1])).astype(dtype)
    d_lse = rng.normal(size=dead_queries.shape[:-1]).astype(dtype)

    with jax.enable_x64(True):
        wide = [x.astype(np.float64) for x in clean]
        expected = quick_jit(lambda *a: with_gradients(case.oracle, *a))(wide, (d_out, d_lse))
    ours = case.ours(implementation)
    # A call that is not differentiated may take another path, so it is checked too.
    plain, (results, gradients) = jax.jit(lambda xs, cs: (ours(*xs), with_gradients(ours, xs, cs)))(
        dirty, (spoiled(d_out, dead_queries), d_lse)
    )
    assert results[0].dtype == dtype
    assert_close([plain, results], [expected[0]] * 2, dtype)
    for gradient, wanted in zip(gradients, expected[1], strict=True):
        narrowest = max(dtype, gradient.dtype, key=lambda d: jnp.finfo(d).eps)
        assert_close(gradient, wanted, narrowest)
