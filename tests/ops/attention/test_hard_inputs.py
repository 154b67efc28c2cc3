"""Inputs on which other attention functions fail. The toy has equal logits and three values."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention.canonical import _ATTENTION
from tests.backends import on_each
from tests.ops.attention import oracle
from tests.ops.attention.cases import make_case
from tests.support import assert_close

ONES = np.ones((3, 1, 1), np.float32)
VALUES = np.array([10, 20, 60], np.float32).reshape(3, 1, 1)
NAN_LAST = np.array([1, 1, np.nan], np.float32).reshape(3, 1, 1)


pytestmark = on_each(_ATTENTION)


@pytest.fixture
def attention(implementation):
    return functools.partial(jaxops.dot_product_attention, implementation=implementation)


def gradients(attention, *arrays, **options):
    return jax.grad(lambda *a: attention(*a, **options).sum(), (0, 1, 2))(*arrays)


@pytest.mark.parametrize(
    "options",
    [
        {"mask": np.zeros((3, 3), bool)},
        {"key_value_seq_lengths": 0},
        {"bias": np.full((3, 3), -np.inf)},
    ],
    ids=str,
)
def test_nothing_to_see(attention, options):
    out, residual = attention(ONES, ONES, VALUES, return_residual=True, **options)
    np.testing.assert_array_equal(out, 0)
    np.testing.assert_array_equal(residual, -np.inf)
    np.testing.assert_array_equal(gradients(attention, ONES, ONES, VALUES, **options), 0)


def test_a_single_key_that_one_query_does_not_see(attention):
    mask = np.array([[True], [True], [False]])
    actual = gradients(attention, NAN_LAST, ONES[:1], VALUES[:1], mask=mask)
    assert [g.ravel().tolist() for g in actual] == [[0, 0, 0], [0], [2]]


def test_left_padding_does_not_read_the_future(attention):
    out = attention(ONES, ONES, VALUES, is_causal=True, key_start=1)
    np.testing.assert_allclose(out.ravel(), [0, 20, 40], rtol=1e-6)


@pytest.mark.parametrize("arrays", [(ONES, NAN_LAST, VALUES), (ONES, ONES, VALUES * NAN_LAST)])
def test_masked_nan(attention, arrays):
    mask = np.array([True, True, False])
    np.testing.assert_allclose(attention(*arrays, mask=mask), 15, rtol=1e-6)
    chex.assert_tree_all_finite(gradients(attention, *arrays, mask=mask))


@pytest.mark.parametrize("residual", [False, True])
def test_a_nan_that_takes_part_shows(attention, residual):
    arrays = list(make_case((3,), 600, 600, 1, 1, 4, np.float32).arrays.values())
    for row, x in enumerate(arrays):
        x[row, 300, 0, 0] = np.nan
    lengths = np.full(3, 590)
    out = attention(*arrays, is_causal=True, query_seq_lengths=lengths, return_residual=residual)
    out = out[0] if residual else out
    assert np.isnan(out[0, 300]).all()
    assert np.isnan(out[1:, 300:590, 0, 0]).all()
    np.testing.assert_array_equal(out[:, 590:], 0)


@pytest.mark.parametrize(("window", "expected"), [(None, 30), ((1, 0), 40)])
def test_one_query_at_the_end_of_a_cache(attention, window, expected):
    options = {"is_causal": True, "local_window_size": window}
    out = attention(ONES[:1], ONES, VALUES, query_offset=2, **options)
    np.testing.assert_allclose(out, expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"query_offset=0.*query_offset=2"):
        attention(ONES[:1], ONES, VALUES, **options)


def test_float16_logit_beyond_its_range(attention):
    large = (300 * ONES).astype(np.float16)
    arrays = (large, large, VALUES.astype(np.float16))
    np.testing.assert_allclose(attention(*arrays), 30)
    np.testing.assert_allclose(gradients(attention, *arrays)[2], 1, rtol=1e-3)


@pytest.mark.parametrize("bias", [-1e9, np.finfo(np.float32).min])
@pytest.mark.parametrize("keys", [100, 1100])
def test_a_finite_bias_hides_nothing(attention, bias, keys):
    q, k, v = make_case((), 40, keys, 1, 1, 2, np.float32).arrays.values()
    options = {"bias": np.full((40, 1), bias, np.float32)}
    assert_close(attention(0 * q, k, v, **options), np.broadcast_to(v.mean(0), q.shape))
    assert_close(gradients(attention, 0 * q, k, v, **options)[2], np.full(v.shape, 40 / keys))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint32])
def test_traced_integers_of_any_type_are_clamped(attention, dtype):
    q, k, v = make_case((2,), 2, 300, 1, 1, 2, np.float32).arrays.values()
    numbers = np.array([np.iinfo(dtype).max, np.iinfo(dtype).min], dtype)

    def call(attention, n):
        return attention(
            q, k, v, is_causal=True, query_offset=n, key_value_seq_lengths=n[::-1] | 64
        )

    expected = call(functools.partial(oracle.attention, xp=np), numbers)
    assert_close(jax.jit(functools.partial(call, attention))(numbers), expected)


@pytest.mark.parametrize(
    ("batch", "t", "s", "size"), [(0, 2, 2, 4), (1, 0, 2, 4), (1, 2, 0, 4), (1, 2, 2, 0)]
)
def test_empty_axes(batch, t, s, size):
    arrays = (
        jnp.ones((batch, t, 2, size)),
        jnp.ones((batch, s, 1, size)),
        jnp.ones((batch, s, 1, 3)),
    )
    out = jaxops.dot_product_attention(*arrays, is_causal=True, query_offset=0)
    np.testing.assert_array_equal(out, np.full((batch, t, 2, 3), min(s, 1)), strict=False)
    chex.assert_trees_all_equal_shapes(gradients(jaxops.dot_product_attention, *arrays), arrays)


def test_vmap_over_nothing():
    x = jnp.ones((0, 40, 2, 8))
    mapped = jax.vmap(functools.partial(gradients, jaxops.dot_product_attention))
    chex.assert_trees_all_equal_shapes(mapped(x, x, x), (x, x, x))


def test_agrees_with_jax_nn_where_both_are_defined():
    case = make_case((2,), 9, 9, 4, 2, 8, np.float32, mask=(2, 1, 9, 9), scale=0.4)
    case.options["mask"] |= np.eye(9, dtype=bool)
    options = {"local_window_size": (3, 2), "query_seq_lengths": jnp.array([9, 5]), **case.options}
    q, k, v = case.arrays.values()
    assert_close(*(m.dot_product_attention(q, k, v, **options) for m in (jaxops, jax.nn)))


@pytest.mark.slow
@pytest.mark.parametrize("keys", [100, 2048])
@pytest.mark.parametrize(
    "options", [{}, {"bias": np.float32([-1e9])}, {"sinks": np.float32([-1e9])}], ids=str
)
def test_the_backward_pass_reads_no_rounded_output(attention, keys, options):
    # The output, 257, lies between two bfloat16 numbers. All keys are equal, so dq is 0.
    query, key = jnp.zeros((40, 1, 1), jnp.bfloat16), jnp.full((keys, 1, 1), 8, jnp.bfloat16)
    value = jnp.resize(jnp.array([256, 258], jnp.bfloat16), key.shape)
    d_query = jax.jit(functools.partial(gradients, attention, **options))(query, key, value)[0]
    np.testing.assert_allclose(d_query.astype(float), 0, atol=1e-3)


@pytest.mark.parametrize("cap", [1e19, 1e38, 1e300, 10**400, np.inf])
def test_a_huge_soft_cap_is_none(attention, cap):
    q, k, v = make_case((), 5, 7, 1, 1, 4, np.float32).arrays.values()
    assert_close(attention(q, k, v, logits_soft_cap=cap), attention(q, k, v))
    assert_close(gradients(attention, q, k, v, logits_soft_cap=cap), gradients(attention, q, k, v))


def test_a_tiny_soft_cap_levels_the_logits(attention):
    assert_close(attention(0 * ONES, ONES, VALUES, logits_soft_cap=1e-300), np.full((3, 1, 1), 30))


@pytest.mark.parametrize(
    ("offset", "window", "expected"),
    [
        (10**9, (10**9 - 6, 0), 6.5),
        (2**40, (2**40 - 6, None), 6.5),
        (-(10**9), (0, 10**9 + 1), 0.5),
        (np.uint32(2**32 - 1), (2**32 - 7, 10**30), 6.5),
        (np.int8(-128), (10**30, 129), 0.5),
        (10**9, (5, 5), 0),
    ],
)
def test_a_huge_offset_and_a_huge_window_cancel(attention, offset, window, expected):
    def call(offset):
        value = np.arange(8, dtype=np.float32).reshape(8, 1, 1)
        return attention(ONES[:1], 0 * value, value, query_offset=offset, local_window_size=window)

    assert call(offset).item() == expected
    if abs(int(offset)) < 2**32:
        assert jax.jit(call)(offset).item() == expected


@pytest.mark.slow
@pytest.mark.parametrize("keys", [70, 1100])
def test_a_scale_for_each_example_and_its_gradient(attention, keys):
    case = make_case(
        (2,),
        37,
        keys,
        4,
        2,
        8,
        np.float32,
        query_seq_lengths=np.array([37, 5]),
        logits_soft_cap=3.0,
    )
    q, k, v = case.arrays.values()

    def run(attention, q):
        def loss(scale, q, k):
            return jnp.sin(attention(q, k, v, scale=scale, **case.options)).sum()

        return jax.jit(jax.vmap(jax.value_and_grad(loss, (0, 1, 2)), (0, None, None)))(
            np.float32([0.3, 0]), q, k
        )

    actual = run(attention, np.where(case.padding()[0], np.nan, q))
    with jax.enable_x64(True):
        assert_close(actual, run(oracle.attention, q))
