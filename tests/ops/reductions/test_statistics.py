import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from tests.backends import on
from tests.ops.reductions.oracle import LAYOUTS, rows
from tests.support import assert_close, assert_each_close

# The second length is enough for a kernel.
both_lowerings = pytest.mark.parametrize("n", [6, 4100])


def everything(xp, norm, x, **options):
    names = ("sum", "prod", "mean", "var", "std")
    return [getattr(xp, name)(x, **options) for name in names] + [norm(x, **options)]


def numpy_norm(x, **options):
    return np.sqrt(np.sum(np.abs(x) ** 2, **options))


@pytest.mark.parametrize("layout", ["small", "ragged_rows", "long_rows", "columns", "apart", "all"])
def test_values(rng, layout):
    shape, axis = LAYOUTS[layout]
    x = (1 + rng.standard_normal(shape) / 300).astype(np.float32)
    options = {"axis": axis, "keepdims": layout == "apart"}
    actual = jax.jit(lambda x: everything(jaxops, jaxops.vector_norm, x, **options))(x)
    assert_each_close(actual, everything(np, numpy_norm, x.astype(float), **options))


@pytest.mark.parametrize(
    ("layout", "mask_shape"),
    [("small", (3, 1, 5)), ("ragged_rows", (1031,)), ("columns", (203, 37))],
)
def test_masked_elements_affect_neither_values_nor_gradients(rng, layout, mask_shape):
    shape, axis = LAYOUTS[layout]
    x = (1 + rng.standard_normal(shape) / 30).astype(np.float32)
    where = rng.random(mask_shape) < 0.7

    @jax.jit
    def run(x):
        ops = lambda x: everything(jaxops, jaxops.vector_norm, x, axis=axis, where=where)  # noqa: E731
        values, pull = jax.vjp(ops, x)
        return values, pull(values)[0]

    values, gradient = run(np.where(where, x, np.nan))
    assert_each_close(values, everything(np, numpy_norm, x.astype(float), axis=axis, where=where))
    assert_array_equal(gradient, np.where(where, run(x)[1], 0))


@both_lowerings
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "complex64"])
@pytest.mark.usefixtures("x64")
def test_inexact_types_are_kept(rng, dtype, n):
    x = np.exp(rng.standard_normal((2, n)) / 50 * (1 + 1j if dtype == "complex64" else 1))
    x = x.astype(dtype)
    actual = jax.jit(lambda x: everything(jaxops, jaxops.vector_norm, x, axis=1))(x)
    assert [y.dtype for y in actual] == [x.dtype] * 3 + [jnp.finfo(dtype).dtype] * 3
    assert_close(
        actual,
        everything(np, numpy_norm, x.astype(complex if x.dtype.kind == "c" else float), axis=1),
    )


@both_lowerings
@pytest.mark.parametrize(
    ("dtype", "total"), [("bool", "int32"), ("int8", "int32"), ("uint8", "uint32")]
)
def test_integers_widen(rng, dtype, total, n):
    x = rng.integers(-128, 128, (2, n)).clip(0 if dtype == "bool" else None).astype(dtype)
    actual = jax.jit(lambda x: everything(jaxops, jaxops.vector_norm, x, axis=1))(x)
    assert [y.dtype for y in actual] == [total] * 2 + ["float32"] * 4
    wide = x.astype(float)
    expected = [x.sum(1, total), x.prod(1, total), wide.mean(1), wide.var(1), wide.std(1)]
    assert_close(actual, [*expected, numpy_norm(wide, axis=1)])


def test_dtype_casts_before_it_reduces():
    assert jaxops.sum(jnp.array([0.75, 0.75]), dtype=jnp.int32) == 0
    assert jaxops.sum(jnp.array([100, 100], jnp.int8), dtype=jnp.int8) == -56
    assert jaxops.sum(jnp.full(3, 60000, jnp.float16), dtype=jnp.float32) == 180000
    assert jaxops.mean(jnp.full(70000, 3, jnp.float16)) == 3
    with pytest.warns(UserWarning, match="jax_enable_x64"):
        assert jaxops.sum(jnp.ones(2), dtype=np.float64).dtype == jnp.float32


def test_empty_slices():
    actual = everything(jaxops, jaxops.vector_norm, jnp.ones((1, 0)), axis=1)
    assert_array_equal(np.ravel(actual), [0, 1, np.nan, np.nan, np.nan, 0])


@on(None, "xla")
@both_lowerings
def test_nan_and_infinity_are_not_swallowed(n):
    x = np.ones((2, n), np.float32)
    x[:, -2] = np.nan, np.inf
    actual = jax.jit(lambda x: everything(jaxops, jaxops.vector_norm, x, axis=1))(x)
    assert np.isnan(np.array(actual)[:, 0]).all()
    assert_array_equal(np.array(actual)[:, 1], [np.inf, np.inf, np.inf, np.nan, np.nan, np.inf])


def test_correction():
    x = jnp.array([1.0, 2.0, 6.0])
    corrected = jax.jit(lambda correction: jaxops.var(x, correction=correction))
    assert_allclose([corrected(c) for c in (1.0, 2.5, 3.0, 4.0)], [7, 28, np.nan, np.nan], 1e-6)
    assert_allclose(jaxops.std(x, correction=1, where=x < 6), 0.5**0.5, 1e-6)


@on(None, "xla")
@both_lowerings
def test_variance_survives_offsets_outliers_and_trends(rng, n):
    noise = rng.standard_normal(n)
    head = np.arange(n) < 16
    x = np.float32([1e4 + noise, 1e7 + noise, 1e3 * head + noise, np.arange(n), np.full(n, 0.1)])
    assert_allclose(jaxops.var(x, axis=1), x.astype(float).var(1), rtol=1e-5, atol=1e-30)


@on(None, "xla")
@both_lowerings
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64"])
@pytest.mark.usefixtures("x64")
def test_norm_and_std_cover_the_whole_range(rng, dtype, n):
    info = jnp.finfo(dtype)
    sizes = 2.0 ** np.linspace(info.minexp + 3, info.maxexp - 8, 24).round()[:, None]
    unit = rng.choice([-1.5, -1.0, 1.25], (24, n))
    unit[:, 0] = 1.75
    x, tolerance = (unit * sizes).astype(dtype), 8 * float(info.eps)
    for op, expected in [(jaxops.vector_norm, numpy_norm(unit, axis=1)), (jaxops.std, unit.std(1))]:
        assert_allclose(op(x, axis=1).astype(float), expected * sizes[:, 0], tolerance)
    gradient = jax.grad(lambda x: jaxops.vector_norm(x, axis=1).sum())(x)
    assert_close(gradient, unit / numpy_norm(unit, axis=1, keepdims=True))


def test_norms_that_overflow_elsewhere():
    assert_allclose(jaxops.vector_norm(jnp.array([3e20, 4e20])), 5e20, 1e-6)
    assert_allclose(jaxops.vector_norm(jnp.array([3e38, 1e38])), 10**38.5, 1e-6)
    assert_allclose(jaxops.vector_norm(jnp.array([3e20 + 4e20j])), 5e20, 1e-6)
    assert jaxops.vector_norm(jnp.array([300, 400], jnp.float16)) == 500


@pytest.mark.parametrize("order", [0, 1, 3, 0.5, -1, -2.5, np.inf, -np.inf])
def test_norms_of_any_order(rng, order):
    x = rng.standard_normal((3, 50, 30)).astype(np.float32)
    x[:, 0, 0] = 0
    with np.errstate(divide="ignore"):
        expected = np.linalg.norm(rows(x.astype(float), (0, 2)), order, axis=-1)
    for size in (1, 2.0**100, 2.0**-100):
        actual = jaxops.vector_norm(x * size, axis=(0, 2), ord=order)
        assert_allclose(actual, expected * (size if order else 1), 2e-5)


@both_lowerings
def test_gradient_is_zero_at_a_kink(n):
    for order in (1, 2, 3, np.inf):
        gradient = jax.grad(lambda x, p=order: jaxops.vector_norm(x, ord=p))(jnp.zeros(n))
        assert not gradient.any()
    assert not jax.grad(jaxops.std)(jnp.full(n, 0.1)).any()


def test_bad_arguments_are_named():
    x = jnp.ones(3)
    with pytest.raises(TypeError, match="dtype must be a numeric type"):
        jaxops.sum(x, dtype="text")
    with pytest.raises(TypeError, match="dtype must be complex"):
        jaxops.sum(x * 1j, dtype=jnp.float32)
    with pytest.raises(TypeError, match="ord must be one real number"):
        jaxops.vector_norm(x, ord="fro")
    with pytest.raises(TypeError, match="correction must be one real number"):
        jaxops.var(x, correction=x)
    with pytest.raises(TypeError, match="x must be an array of numbers"):
        jaxops.mean("text")


@pytest.mark.parametrize("shape", [(4096,), (3, 4096), (4096, 3)])
def test_a_product_whose_partial_ones_are_in_range_only_in_order(shape):
    axis = shape.index(4096)
    x = np.moveaxis(np.resize(np.float32([2, 0.5]), sorted(shape)), -1, axis)
    assert_array_equal(jaxops.prod(x, axis=axis), 1)
    assert_array_equal(jaxops.reduce_tensor(x, "mul_no_zeros", axis=axis), 1)


@both_lowerings
@pytest.mark.parametrize(
    "first", [np.int32(1_700_000_000), np.int32(-(2**31)), np.uint32(2**32 - 40)]
)
def test_integers_are_centred_before_they_are_rounded(first, n):
    steps = np.resize([0, 10, 20, 30], n).astype(first.dtype)
    x, where = first + steps, steps != 30
    assert_each_close([jaxops.var(x), jaxops.std(x)], [steps.var(), steps.std()])
    assert_each_close(jaxops.var(np.where(where, x, 0), where=where), steps[where].var())
    y, mean, variance = jaxops.layer_norm(x, return_stats=True, epsilon=0)
    assert_each_close(
        [y, mean, variance], [(steps - steps.mean()) / steps.std(), x.mean(), x.var()]
    )


@pytest.mark.parametrize("op", [jaxops.var, jaxops.std, jaxops.mean])
def test_an_undefined_slice_that_nothing_uses_has_no_gradient(op):
    x = jnp.array([[1, 3], [5, jnp.nan], [jnp.nan, jnp.nan]])
    options = {} if op is jaxops.mean else {"correction": 1}
    results = lambda x: op(x, axis=1, where=~jnp.isnan(x), **options)  # noqa: E731
    first = {"var": [-2, 2], "std": [-(0.5**0.5), 0.5**0.5], "mean": [0.5, 0.5]}[op.__name__]
    assert_allclose(jax.grad(lambda x: results(x)[0])(x), [first, [0, 0], [0, 0]], 1e-6)
    assert jnp.isnan(results(x)).tolist() == [False, op is not jaxops.mean, True]


def test_huge_options():
    x = jnp.array([3.0, -7.0, 5.0])
    for order in (1e7, 1e12, 1e300, 10**400):
        assert_allclose([jaxops.vector_norm(x, ord=p) for p in (order, -order)], [7, 3], 1e-6)
    assert jax.grad(lambda x: jaxops.vector_norm(x, ord=1e300))(x).tolist() == [0, -1, 0]
    assert jnp.isnan(jaxops.var(x, correction=1e300))


@pytest.mark.parametrize("axis", [0, 1])
def test_inputs_that_are_computed_cover_the_whole_range_too(rng, axis):
    unit = rng.choice([-1.5, -1.0, 1.25], (5, 1031))
    sizes = 2.0 ** np.array([-120, -70, 0, 70, 118])[:, None]
    x = np.float32([*(unit * sizes), 1e7 + 4 * unit[0], np.full(1031, 0.1), np.full(1031, 1e30)])
    x = x.T.copy() if axis == 0 else x
    norm, std = jax.jit(lambda x: [f(-x, axis=axis) for f in (jaxops.vector_norm, jaxops.std)])(x)
    assert_each_close(
        [norm, std], [numpy_norm(x.astype(float), axis=axis), x.astype(float).std(axis)]
    )


def test_a_norm_of_small_integers_is_exact():
    assert jaxops.vector_norm(jnp.array([[5.0, 12], [8, 15], [20, 21]]), axis=1).tolist() == [
        13,
        17,
        29,
    ]
