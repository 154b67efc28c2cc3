import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from tests.backends import on
from tests.support import assert_close, assert_each_close

pytestmark = on("llvm", "xla", "reference")
KINDS = ("softmax", "log_softmax", "logsumexp")


def all_kinds(x, **options):
    return [getattr(jaxops, kind)(x, **options) for kind in KINDS]


def oracle(x, axis, where=True):
    x = np.where(where, x.astype(float), -np.inf)
    total = np.logaddexp.reduce(x, axis, keepdims=True)
    return [np.exp(x - total), x - total, total.squeeze(axis)]


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((5, 1031), 1, "float32"),
        ((9, 3, 11), (0, 2), "float32"),
        ((33, 5), 0, "float64"),
        ((3, 300), 1, "float16"),
        ((3, 300), 1, "bfloat16"),
    ],
)
@pytest.mark.usefixtures("x64")
def test_values_and_types(rng, shape, axis, dtype):
    x = (200 + 3 * rng.standard_normal(shape)).astype(dtype)
    actual = all_kinds(x, axis=axis)
    assert [y.dtype for y in actual] == [dtype, dtype, jnp.promote_types(dtype, "float32")]
    assert_close(actual, oracle(x, axis))
    assert_each_close(actual[::2], oracle(x, axis)[::2])


def test_masked_elements_affect_neither_values_nor_gradients(rng):
    x, where = rng.standard_normal((4, 37), np.float32), rng.random(37) < 0.6

    @jax.jit
    def run(x, padding):
        ops = lambda x: all_kinds(x, axis=1, where=where)  # noqa: E731
        values, pull = jax.vjp(ops, jnp.where(where, x, padding))
        cotangent = jnp.where(where, x, padding)
        return values, pull([cotangent, cotangent, x[:, 0]])[0]

    values, gradient = run(x, np.nan)
    assert_each_close(values, oracle(x, 1, where))
    assert_array_equal(gradient, np.where(where, run(x, 1.0)[1], 0))


# The largest size is one that XLA fuses whole.
@pytest.mark.parametrize("shape", [(2, 1), (2, 3), (1024, 2048)])
def test_slices_with_nothing_in_them(shape):
    x = jnp.full(shape, -jnp.inf)
    for kind, value in zip(KINDS, (0, -np.inf, -np.inf), strict=True):
        op = getattr(jaxops, kind)
        y, pull = jax.vjp(lambda x, op=op: op(x, axis=1), x)
        assert (np.asarray(y) == value).all()
        assert not np.any(pull(jnp.full_like(y, 100))[0])


def test_stacked_slices_with_nothing_in_them():
    def ops(x):
        return all_kinds(jnp.stack([x, 2 * x, 3 * x], 1), axis=1)

    for y, value in zip(jax.jit(ops)(jnp.full(4, -jnp.inf)), (0, -np.inf, -np.inf), strict=True):
        assert_array_equal(y, value)


@pytest.mark.parametrize(("shape", "axis"), [((1031, 523), 0), ((17, 33001), 1)])
def test_logsumexp_of_a_large_array(rng, shape, axis):
    x = 200 + 3 * rng.standard_normal(shape, np.float32)
    slices = np.moveaxis(x, axis, -1)
    slices[0], slices[1, -1], slices[2, 500], slices[3, :2] = -np.inf, np.inf, np.nan, np.inf
    slices[3, 900] = np.nan
    for where in (None, rng.random(shape) < 0.7):
        with np.errstate(invalid="ignore"):
            expected = oracle(x, axis, True if where is None else where)[2]
        total = jaxops.logsumexp(x, axis=axis, where=where)
        assert_allclose(total, expected, rtol=1e-6)


def test_axes_of_size_zero():
    y, log_y, total = all_kinds(jnp.ones((2, 0)), axis=1)
    assert (y.shape, log_y.shape, total.tolist()) == ((2, 0), (2, 0), [-np.inf] * 2)


def test_nan_and_infinity():
    lowest = jnp.finfo(jnp.float32).min
    x = jnp.array([[1, jnp.nan], [1, jnp.inf], [jnp.nan, jnp.inf], [lowest, -jnp.inf]])
    y, _, total = all_kinds(x, axis=1)
    assert_array_equal(total, [np.nan, np.inf, np.nan, lowest])
    assert_array_equal(y, [[np.nan] * 2] * 3 + [[1, 0]])


def test_a_nan_in_a_long_row_is_not_passed_over():
    x = np.full((3, 4100), -np.inf, np.float32)
    x[:, 77], x[1, 2000], x[2, 2000] = np.nan, np.inf, 1
    assert all(np.isnan(y).all() for y in all_kinds(x, axis=1))


def test_half_precision_softmax_of_a_long_row_sums_to_one():
    y = jaxops.softmax(jnp.zeros(70000, jnp.float16))
    assert_allclose(np.asarray(y, float).sum(), 1, rtol=5e-3)


def test_gradient_of_a_large_logsumexp_is_exact():
    total = lambda x: jaxops.logsumexp(x)  # noqa: E731
    assert_allclose(jax.grad(total)(jnp.full(3, 1e8)), 1 / 3, rtol=1e-6)


def test_integers_become_floating_point():
    y = jaxops.logsumexp(jnp.array([[0, 0]]), keepdims=True)
    assert_close(y, np.log([[2]]))


def test_every_probability_of_a_long_row_and_its_gradient(rng):
    x = 12 * rng.standard_normal((2, 9001), np.float32).clip(-3, 3)
    expected = oracle(x, 1)[0]
    assert_each_close(jaxops.softmax(x), expected)
    total = lambda x: jaxops.logsumexp(x, axis=1).sum()  # noqa: E731
    assert_each_close(jax.grad(total)(x), expected)


def test_large_integers_keep_their_differences():
    x = np.int32([[1_700_000_000, 1_700_000_003, -(2**31)], [-(2**31), 2**31 - 1, 2**31 - 2]])
    for where in (None, np.array([True, False, True])):
        actual = all_kinds(x, axis=1, where=where)
        lowered = x - np.max(
            x.astype(float),
            1,
            keepdims=True,
            where=True if where is None else where,
            initial=-np.inf,
        )
        expected = oracle(lowered, 1, True if where is None else where)
        assert_each_close(actual[:2], expected[:2])
        assert_each_close(actual[2], oracle(x, 1, True if where is None else where)[2])
