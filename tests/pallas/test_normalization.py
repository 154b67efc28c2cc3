"""The layer norm and RMS norm kernels, interpreted, against NumPy in float64."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.pallas.slice_cases import CASES, interpreted, small_gpu, value_and_pullback
from tests.support import as_float64, assert_close

layer_norm = functools.partial(jaxops.layer_norm, implementation="pallas")
rms_norm = functools.partial(jaxops.rms_norm, implementation="pallas")


def formula(x, scale, dy, axes, *, epsilon=1e-5, centered=True, d_mean=0, d_variance=0):
    """Returns (y before the bias, mean, variance) and the gradients of x, scale and bias."""
    x, dy = as_float64(x), as_float64(dy)
    kept = tuple(a for a in range(x.ndim) if a not in axes)
    scale = np.expand_dims(as_float64(scale), kept)
    average = functools.partial(np.mean, axis=axes, keepdims=True)
    mean = average(x) * centered
    variance = average((x - mean) ** 2)
    z = (x - mean) / np.sqrt(variance + epsilon)
    dz = dy * scale
    dx = (dz - average(dz) * centered - z * average(dz * z)) / np.sqrt(variance + epsilon)
    of_statistics = np.reshape(d_mean, np.shape(d_mean) and mean.shape)
    of_statistics = of_statistics + 2 * (x - mean) * np.reshape(d_variance, of_statistics.shape)
    dx += of_statistics * mean.size / x.size
    outputs = z * scale, mean.squeeze(axes), variance.squeeze(axes)
    return outputs, (dx, (dy * z).sum(kept), dy.sum(kept))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.smoke
def test_layer_norm_both_passes(rng, case):
    x, dy = case.normal(rng), case.normal(rng)
    scale, bias = rng.normal(size=(2, *case.slice_shape)).astype(np.float32)
    d_mean, d_variance = rng.normal(0, 99, (2, *x.sum(case.axes).shape)).astype(np.float32)

    def op(*operands):
        return tuple(layer_norm(*operands, axis=case.axes, return_stats=True))

    cotangents = (dy, d_mean, d_variance)
    actual = interpreted(functools.partial(value_and_pullback, op), cotangents, x, scale, bias)
    (y, *statistics), gradients = formula(
        x, scale, dy, case.axes, d_mean=d_mean, d_variance=d_variance
    )
    y += np.expand_dims(bias, [a for a in range(x.ndim) if a not in case.axes])
    assert_close(actual, (y, statistics, gradients))


@pytest.mark.parametrize("name", ["warp_rows", "staged_rows", "long_columns"])
@pytest.mark.smoke
def test_rms_norm_both_passes(rng, name):
    case = CASES[name]
    x, dy, scale = case.normal(rng), case.normal(rng), case.normal(rng, case.slice_shape)
    op = functools.partial(rms_norm, axis=case.axes, epsilon=0.1)
    actual = interpreted(functools.partial(value_and_pullback, op), dy, x, scale)
    outputs, gradients = formula(x, scale, dy, case.axes, epsilon=0.1, centered=False)
    assert_close(actual, (outputs[0], gradients[:2]))


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_one_gradient_summed_over_many_tiles_a_block(rng, wanted):
    x, dy = rng.normal(size=(2, 39, 600)).astype(np.float32)
    scale = rng.normal(size=600).astype(np.float32)
    with small_gpu():
        gradient = jax.jit(jax.grad(lambda *xs: (layer_norm(*xs) * dy).sum(), wanted))
        assert_close(gradient(x, scale, scale), formula(x, scale, dy, (1,))[1][wanted])


def test_gradient_of_the_variance_alone(rng, x64):
    x = rng.normal(size=(5, 40)).astype(np.float32)
    dx = interpreted(jax.grad(lambda x: layer_norm(x, return_stats=True)[2].sum()), x)
    assert_close(dx, 2 * (as_float64(x) - x.mean(1, keepdims=True)) / 40)


@pytest.mark.parametrize("shape", [(3, 40), (3, 5, 40)])
def test_each_example_has_its_own_gradient_under_vmap(rng, shape):
    x, dy = rng.normal(size=(2, *shape)).astype(np.float32)
    scale = rng.normal(size=40).astype(np.float32)
    gradient = jax.grad(lambda x, scale, dy: (layer_norm(x, scale) * dy).sum(), (0, 1))
    actual = interpreted(jax.vmap(gradient, (0, None, 0)), x, scale, dy)
    expected = [formula(x[i], scale, dy[i], (len(shape) - 2,))[1][:2] for i in range(3)]
    assert_close(actual, [np.stack(gradients) for gradients in zip(*expected, strict=True)])


def test_vmap_over_the_scale_alone(rng):
    x, scales = (rng.normal(size=(n, 40)).astype(np.float32) for n in (5, 3))
    actual = interpreted(jax.vmap(lambda scale: layer_norm(x, scale)), scales)
    assert_close(actual, np.stack([formula(x, scale, x, (1,))[0][0] for scale in scales]))


@pytest.mark.parametrize("length", [4, 1001, 60_001])
def test_layer_norm_of_hard_slices(length):
    ramp = np.arange(length) % 4
    constants = [np.full(length, c) for c in (0, 0.1, 1.2345e10, -3.3e38)]
    x = np.float32([10_000 + ramp, 2**23 + ramp, 1e30 * ramp, 2.2e38 * (ramp - 1.5), *constants])
    y, mean, variance = interpreted(functools.partial(layer_norm, return_stats=True), x)
    expected = formula(x, np.ones(length), x, (1,))[0]
    assert_close(y[:4], expected[0][:4])
    np.testing.assert_array_equal(y[4:], 0)
    np.testing.assert_array_equal(mean[4:], x[4:, 0])
    np.testing.assert_allclose(mean[:3], expected[1][:3], rtol=1e-6)
    np.testing.assert_allclose(variance, [*expected[2][:2], np.inf, np.inf, 0, 0, 0, 0], rtol=1e-5)


@pytest.mark.parametrize(("op", "centered"), [(layer_norm, True), (rms_norm, False)])
def test_range_of_both_passes_without_epsilon(rng, op, centered):
    x = (rng.normal(size=(3, 50)) * [[1e-30], [1e30], [1]]).astype(np.float32)
    x[2, 7] = np.nan
    dy = rng.normal(size=x.shape).astype(np.float32)
    both = functools.partial(value_and_pullback, functools.partial(op, epsilon=0.0))
    y, (dx,) = interpreted(both, dy, x)
    outputs, gradients = formula(x, np.ones(50), dy, (1,), epsilon=0, centered=centered)
    assert_close([*y, *dx], [*outputs[0], *gradients[0]])


@pytest.mark.parametrize("op", [layer_norm, rms_norm])
def test_float16_squares_do_not_overflow(op):
    np.testing.assert_array_equal(interpreted(op, np.float16([1760, -1760])), [1, -1])


def test_float64_parameters_are_refused(x64):
    with jaxops.interpret_kernels(), pytest.raises(ValueError, match="scale is float64"):
        layer_norm(np.ones(8, np.float32), np.ones(8))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"where": np.ones(8, bool)}, "does not know the option 'where'"),
        ({"scale": np.ones((2, 8))}, "one scale for all slices"),
    ],
)
def test_masks_and_parameters_of_each_slice_are_refused(options, reason):
    with jaxops.interpret_kernels(), pytest.raises(ValueError, match=reason):
        layer_norm(np.ones((2, 8), np.float32), **options)


@pytest.mark.parametrize("epsilon", [0.0, 1e300])
def test_a_constant_slice_that_nothing_uses_under_an_extreme_epsilon(epsilon):
    x, dy = np.float32([[1, 2, 4], [3, 3, 3]]), np.float32([[1, 0, 0], [0, 0, 0]])
    both = functools.partial(value_and_pullback, functools.partial(layer_norm, epsilon=epsilon))
    y, (dx, d_scale) = interpreted(both, dy, x, np.float32(1))
    outputs, gradients = formula(x[:1], np.ones(3), dy[:1], (1,), epsilon=epsilon)
    expected = [*outputs[0], *gradients[0], np.zeros(3), gradients[1].sum()]
    for a, b in zip([y[0], *dx, d_scale], expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=2e-5, atol=1e-37)
