"""`quantize`, and attention on a contiguous cache with scales."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention.canonical import _ATTENTION
from tests.backends import on_each
from tests.ops.attention import oracle
from tests.support import assert_close, check_transformation, temporaries

TYPES = ["int8", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"]


def grid(dtype):
    """Returns every finite number of the type, in rising order."""
    every = np.arange(256, dtype=np.uint8).view(jnp.dtype(dtype)).astype(np.float64)
    return np.unique(every[np.isfinite(every)])


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("axis", [-1, 0, (0, 2), None])
def test_values_are_the_nearest_and_fill_the_range(dtype, axis, rng):
    x = (rng.normal(size=(40, 30, 50)) * 10.0 ** rng.integers(-3, 3, (30, 50))).astype(np.float32)
    values, scale = jaxops.quantize(x, dtype, axis=axis)
    numbers = grid(dtype)
    assert (values.dtype, scale.dtype) == (dtype, np.float32)
    np.testing.assert_array_equal(scale, abs(x).max(axis) / np.float32(numbers[-1]))
    exact = x / np.float64(scale if axis is None else np.expand_dims(scale, axis))
    nearest = abs(exact[..., None] - numbers).min(-1)
    assert (abs(np.asarray(values).astype(float) - exact) <= nearest + 3e-7 * abs(exact)).all()


@pytest.mark.parametrize("dtype", TYPES)
def test_zeros_infinities_and_extreme_magnitudes(dtype):
    x = np.float32([[0, 0, 0], [np.inf, -np.inf, 2], [np.nan, 1, 0], [3e38, 0, 0], [2e-38, 0, 0]])
    values, scale = jaxops.quantize(x, dtype)
    values, largest = np.asarray(values).astype(float), grid(dtype)[-1]
    assert_close(scale[:2], np.array([1, 2 / largest]))
    expected = np.array([[0, 0, 0], [1, -1, 1], [1, 0, 0]]) * largest
    np.testing.assert_array_equal(values[[0, 1, 3]], expected)
    # int8 has no NaN, so its scale carries it.
    assert_close(values[2] * scale[2], np.array([np.nan] * 3 if dtype == "int8" else x[2]))
    assert values[4, 0] * float(scale[4]) == pytest.approx(2e-38, rel=0.3, abs=0)
    assert jaxops.quantize(np.ones((2, 0)), dtype).scale.tolist() == [1, 1]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float8_e8m0fnu", "bytes?"])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match="dtype must be int8"):
        jaxops.quantize(np.ones(3), dtype)


@pytest.mark.parametrize(
    ("dtype", "queries", "heads_first", "implementation"),
    [
        ("int8", 1, False, "xla"),
        ("int8", 150, True, "xla"),
        ("int8", 1, True, "llvm"),
        ("float8_e4m3fn", 150, False, "llvm"),
        ("int8", 150, True, "reference"),
        ("float8_e4m3fn", 1, True, "xla"),
        ("float8_e4m3fn", 40, False, "xla"),
        ("float8_e5m2", 600, False, "xla"),
    ],
)
def test_attention_on_a_quantized_cache(dtype, queries, heads_first, implementation, rng):
    shapes = [(2, queries, 4, 32), (2, 700, 2, 32), (2, 700, 2, 24)]
    query, *cache = (rng.normal(size=shape).astype(np.float32) for shape in shapes)
    (key, key_scale), (value, value_scale) = (jaxops.quantize(x, dtype) for x in cache)
    options = {"is_causal": True, "query_offset": np.array([650, 600]) - queries}
    true = [
        np.asarray(x).astype(float) * np.asarray(s)[..., None]
        for x, s in ((key, key_scale), (value, value_scale))
    ]
    expected = oracle.attention(query, *true, xp=np, **options)

    unseen = (np.arange(700) >= 650)[:, None]
    arrays = [query, key, value, *(np.where(unseen, np.nan, x) for x in (key_scale, value_scale))]
    *arrays, key_scale, value_scale = (x.swapaxes(1, 2) if heads_first else x for x in arrays)
    options |= {"key_scale": key_scale, "value_scale": value_scale, "heads_first": heads_first}
    out = jaxops.dot_product_attention(*arrays, **options, implementation=implementation)
    assert_close(out.swapaxes(1, 2) if heads_first else out, expected)


@pytest.mark.slow
@on_each(_ATTENTION, reference=False)
@pytest.mark.parametrize(
    ("name", "keys"),
    [("grad", 30), ("grad", 1100), ("jvp", 30), ("vmap_last", 30), ("hessian", 30)],
)
def test_scales_under_transformations(name, keys, rng):
    stored = rng.integers(-3, 4, (1, keys, 2, 4)).astype(np.int8)
    hidden = (np.arange(keys) >= keys - 3)[:, None]
    options = {"key_value_seq_lengths": keys - 3}

    def ours(query, value, value_scale, key_scale):
        scales = {"key_scale": jnp.where(hidden, np.nan, key_scale), "value_scale": value_scale}
        value = jnp.where(hidden[..., None], np.nan, value)
        return jaxops.dot_product_attention(query, stored, value, **scales, **options)

    def expected(query, value, value_scale, key_scale):
        key, value = stored * key_scale[..., None], value * value_scale[..., None]
        return oracle.attention(query, key, value, **options)

    shapes = [(2, 5, 4, 4), (2, keys, 2, 4), (2,), (2, keys, 2)]
    check_transformation(name, ours, expected, *(rng.normal(size=x).astype("f") for x in shapes))


@on_each(_ATTENTION, reference=False)
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn"])
def test_a_long_cache_is_not_widened_as_a_whole(dtype):
    cache = jax.ShapeDtypeStruct((4, 32768, 8, 64), dtype)
    attend = functools.partial(jaxops.dot_product_attention, key_scale=0.1, value_scale=0.1)
    assert temporaries(attend, np.ones((4, 1, 32, 64), np.float32), cache, cache) < 8 * 2**20
