import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxops
from tests.backends import on
from tests.support import assert_close

each = on("llvm", "xla", "reference")


def layer_norm(x, scale=1, bias=0, axis=-1, epsilon=1e-5):
    """The textbook formula, for NumPy or JAX arrays."""
    mean, variance = x.mean(axis, keepdims=True), x.var(axis, keepdims=True)
    y = (x - mean) / (variance + epsilon) ** 0.5 * scale + bias
    return y, mean.squeeze(axis), variance.squeeze(axis)


def rms_norm(x, scale=1, axis=-1, epsilon=1e-6):
    return x / ((x * x).mean(axis, keepdims=True) + epsilon) ** 0.5 * scale


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((5, 1031), (1,), "float32"),
        ((9, 3, 11), (0, 2), "float32"),
        ((33, 5), (0,), "float64"),
        ((3, 300), (1,), "float16"),
        ((3, 300), (1,), "bfloat16"),
    ],
)
@pytest.mark.usefixtures("x64")
@each
def test_values_types_and_gradients(rng, shape, axis, dtype):
    spread_out = [n if a in axis else 1 for a, n in enumerate(shape)]
    x = (3 + rng.standard_normal(shape)).astype(dtype)
    scale, bias = rng.standard_normal((2, *(shape[a] for a in axis))).astype(dtype)

    def ours(x, scale, bias):
        normalized = jaxops.layer_norm(x, scale, bias, axis=axis, return_stats=True)
        return *normalized, jaxops.rms_norm(x, scale, axis=axis)

    def oracle(x, scale, bias):
        scale, bias = scale.reshape(spread_out), bias.reshape(spread_out)
        return *layer_norm(x, scale, bias, axis), rms_norm(x, scale, axis)

    def with_gradients(f, *arguments):
        outputs, pull = jax.vjp(f, *arguments)
        return outputs, pull(tuple(y + 1 for y in outputs))

    run = jax.jit(with_gradients, static_argnums=0)
    actual, wide = run(ours, x, scale, bias), jnp.promote_types(dtype, "float32")
    assert [y.dtype for y in jax.tree.leaves(actual)] == [dtype, wide, wide] + [dtype] * 4
    assert_close(actual, run(oracle, *(a.astype(float) for a in (x, scale, bias))), dtype)


@pytest.mark.parametrize("epsilon", [1e-5, 0.0])
@each
def test_whole_range_of_sizes_and_offsets(rng, epsilon, implementation):
    noise = rng.choice([-1.5, -1.0, 1.25, 1.75], 40)
    sizes = 2.0 ** np.array([-124, -100, -64, -20, 0, 63, 64, 100, 127])
    x = np.float32([*np.outer(sizes, noise), 1e4 + noise, 1e7 + 4 * noise, 1e30 + 1e24 * noise])
    options = {"epsilon": epsilon, "implementation": implementation}
    y, mean, variance = jaxops.layer_norm(x, return_stats=True, **options)
    expected = layer_norm(x.astype(float), epsilon=epsilon)
    assert_allclose(y, expected[0], rtol=2e-5)
    assert_allclose(mean[1:], expected[1][1:], rtol=2e-5)
    assert_allclose(variance[3:6], expected[2][3:6], rtol=2e-5)
    assert_allclose(jaxops.rms_norm(x, **options), rms_norm(x.astype(float), epsilon=epsilon), 2e-5)

    x, dy = x[1:8], rng.standard_normal(40, np.float32)
    for ours, oracle in [
        (jaxops.layer_norm, lambda x: layer_norm(x, epsilon=epsilon)[0]),
        (jaxops.rms_norm, lambda x: rms_norm(x, epsilon=epsilon)),
    ]:
        actual = jax.jit(jax.grad(lambda x, f=ours: (f(x, **options) * dy).sum()))(x)
        with jax.enable_x64(True):
            expected = jax.jit(jax.grad(lambda x, f=oracle: (f(x) * dy).sum()))(x.astype(float))
        assert_close(list(np.asarray(actual)), list(np.asarray(expected)))


@each
def test_constant_slices_give_the_bias(implementation):
    x = jnp.outer(jnp.array([0, 0.1, 1e30, -3e38]), jnp.ones(7))
    y, pull = jax.vjp(lambda x: jaxops.layer_norm(x, None, 2.0, implementation=implementation), x)
    assert (y == 2).all()
    dy = np.arange(7.0)
    assert_close(pull(jnp.tile(dy, (4, 1)))[0], np.tile(dy - 3, (4, 1)) / 1e-5**0.5)


@each
def test_half_precision_with_a_large_value(implementation):
    x = np.array([1760, 1, -2, 3], np.float16)
    wide = x.astype(float)
    assert_close(jaxops.layer_norm(x, implementation=implementation), layer_norm(wide)[0])
    assert_close(jaxops.rms_norm(x, implementation=implementation), rms_norm(wide))


def test_nan_stays_in_its_own_slice():
    for op in (jaxops.layer_norm, jaxops.rms_norm):
        y = op(jnp.array([[1, jnp.nan], [-1, 1]]))
        assert_close(y, np.array([[np.nan, np.nan], [-1, 1]]))


def test_gradient_of_the_statistics_alone():
    x = jnp.array([1.0, 2.0, 6.0])
    gradients = jax.jacrev(lambda x: jaxops.layer_norm(x, return_stats=True)[1:])(x)
    assert_close(gradients, (np.full(3, 1 / 3), np.array([-4, -2, 6]) / 3))


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(shape):
    total = lambda x, scale: jaxops.layer_norm(x, scale).sum()  # noqa: E731
    dx, d_scale = jax.grad(total, (0, 1))(jnp.ones(shape), jnp.ones(shape[1]))
    assert (dx.shape, d_scale.tolist()) == (shape, [0] * shape[1])


def test_result_has_the_type_of_x_whatever_the_parameters():
    assert jaxops.layer_norm(jnp.ones(3, jnp.bfloat16), jnp.ones(3), 1).dtype == jnp.bfloat16
    assert jaxops.rms_norm(jnp.arange(3)).dtype == jnp.float32


def test_bad_arguments_are_named():
    x = jnp.ones((2, 3))
    with pytest.raises(ValueError, match="scale must broadcast"):
        jaxops.layer_norm(x, jnp.ones(2))
    with pytest.raises(ValueError, match="epsilon must be finite and at least 0"):
        jaxops.rms_norm(x, epsilon=-1)
    with pytest.raises(TypeError, match="epsilon must be a Python number"):
        jax.jit(lambda epsilon: jaxops.rms_norm(x, epsilon=epsilon))(1e-5)
    with pytest.raises(TypeError, match="bias must be real"):
        jaxops.layer_norm(x, None, 1j)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "parameter", "mask"),
    [((2,), (4, 37), (3, 1, 37)), ((0, 2), (3, 4, 1), (4, 37)), ((1, 2), (3, 1, 1), (3, 4, 1))],
    ids=["per head", "per channel", "per example"],
)
@each
def test_masks_and_parameters_that_broadcast_to_x(rng, axis, parameter, mask, implementation):
    x = 100 + rng.standard_normal((3, 4, 37), np.float32)
    scale, bias = rng.standard_normal((2, *parameter), np.float32)
    where = rng.random(mask) < 0.7
    where[0] = False  # Some slices have nothing left.

    def ours(x, scale, bias):
        options = {"axis": axis, "where": where, "implementation": implementation}
        return *jaxops.layer_norm(x, scale, bias, return_stats=True, **options), jaxops.rms_norm(
            x, scale, **options
        )

    def oracle(x, scale, bias):
        def mean(z):
            full = np.broadcast_to(where, z.shape)
            return (z * full).sum(axis, keepdims=True) / np.maximum(
                full.sum(axis, keepdims=True), 1
            )

        variance = mean((x - mean(x)) ** 2)
        y = (x - mean(x)) / (variance + 1e-5) ** 0.5 * scale + bias
        rms = x / (mean(x * x) + 1e-6) ** 0.5 * scale
        return y * where, mean(x).squeeze(axis), variance.squeeze(axis), rms * where

    def with_gradients(f, x, padding):
        outputs, pull = jax.vjp(f, jnp.where(where, x, padding), scale, bias)
        return outputs, pull(
            tuple(
                jnp.where(where, jnp.cos(y), padding) if y.ndim == 3 else y * 0 + 1 for y in outputs
            )
        )

    run = jax.jit(with_gradients, static_argnums=0)
    actual = run(ours, x, np.nan)
    with jax.enable_x64(True):
        assert_close(actual, run(oracle, x.astype(float), 0.0))


def test_a_parameter_that_fits_the_normalized_axes_lies_along_them(rng):
    x, scale = rng.standard_normal((3, 3), np.float32), np.float32([1, 2, 3])
    assert_close(jaxops.rms_norm(x, scale, axis=0), rms_norm(x, scale[:, None], axis=0))
    assert_close(jaxops.rms_norm(x, scale[None], axis=0), rms_norm(x, scale, axis=0))


@pytest.mark.parametrize("op", [jaxops.layer_norm, jaxops.rms_norm])
@each
def test_an_undefined_slice_that_nothing_uses_has_no_gradient(op, implementation):
    def normalized(x, scale):
        return op(x, scale, epsilon=0, implementation=implementation)

    x, scale = jnp.array([[1.0, 2, 4], [0, 0, 0]]), jnp.ones(3)
    gradient = jax.grad(lambda *xs: normalized(*xs)[0, 0], (0, 1))
    (dx, d_scale), (alone, d_scale_alone) = gradient(x, scale), gradient(x[:1], scale)
    assert_close((dx, d_scale), (np.pad(alone, [(0, 1), (0, 0)]), d_scale_alone))
    assert jnp.isnan(normalized(x, scale)[1]).all()


@pytest.mark.parametrize("epsilon", [1e-60, 1e39, 1e300])
@each
def test_an_epsilon_beyond_the_range_of_float32(epsilon, implementation):
    x = np.float32([[1, 2, 4], [3, 3, 3]])
    actual = jaxops.layer_norm(x, epsilon=epsilon, implementation=implementation)
    assert_allclose(actual, layer_norm(x.astype(float), epsilon=epsilon)[0], rtol=2e-5, atol=1e-37)
