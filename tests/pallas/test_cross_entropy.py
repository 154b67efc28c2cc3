"""The cross-entropy kernels, interpreted, against the definition in float64."""

import jax
import numpy as np
import pytest

import jaxops
from tests.ops.losses import OPTIONS, check_cross_entropy, draw
from tests.support import assert_each_close

CASES = [
    ((2, 5, 1003), "float32", {}),
    ((70, 24), "float16", OPTIONS),
    ((3, 50257), "bfloat16", OPTIONS),
    ((2, 151936), "float32", {"label_smoothing": 0.1}),
]


@pytest.mark.smoke
@pytest.mark.every_jax
@pytest.mark.parametrize(("shape", "dtype", "options"), CASES)
def test_results_and_gradients(shape, dtype, options, rng):
    with jaxops.interpret_kernels():
        check_cross_entropy(*draw(rng, shape, shape[-1], dtype), "pallas", **options)


@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_hard_rows(smoothing):
    logits = np.full((6, 9001), 1e8, "f")
    logits[1, :9000], logits[2, 5], logits[3, 5], logits[4] = -np.inf, np.nan, np.inf, -np.inf
    labels = np.array([9000] * 5 + [9001])
    with jaxops.interpret_kernels():
        options = {"label_smoothing": smoothing, "implementation": "pallas"}
        actual = jax.jit(lambda *xs: jaxops.cross_entropy(*xs, **options))(logits, labels)
    assert_each_close(actual, np.array([np.log(9001), np.inf if smoothing else 0, *[np.nan] * 4]))


def test_a_soft_cap_leaves_a_class_excluded():
    logits = np.float32([[0] * 4 + [-np.inf] * 36])
    options = {"logits_soft_cap": 2.0, "implementation": "pallas"}
    step = jax.value_and_grad(lambda x: jaxops.cross_entropy(x, np.array([0]), **options).sum())
    with jaxops.interpret_kernels():
        loss, gradient = jax.jit(step)(logits)
    np.testing.assert_allclose(loss, np.log(4), atol=1e-6)
    np.testing.assert_allclose(gradient[0], [-0.75] + [0.25] * 3 + [0] * 36, atol=1e-6)
