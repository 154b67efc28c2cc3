"""Loads the outputs of the real MXNet, Paddle and PyTorch; see data/golden/README.md."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

# The largest |error| / (1 + |value|), by the type that upstream computed in.
TOLERANCE = {"float64": 1e-9, "float32": 2e-5, "float16": 2e-3}


def golden_cases(name):
    """Parametrizes a test over `case`, a dictionary of each case's arrays and parameters."""
    cases = {}
    with np.load(Path(__file__).parent / "data" / "golden" / f"{name}.npz") as arrays:
        for key, array in arrays.items():
            case, field = key.split(".", 1)
            cases.setdefault(case, {"name": case})[field] = array if array.ndim else array.item()
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def assert_matches(actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or TOLERANCE[expected.dtype.name]
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def widened(arrays):
    """Undoes the storing of inputs in float32, for cases that upstream ran in float64."""
    return jax.tree.map(lambda x: x.astype(np.float64), arrays)


def with_gradients(function, arrays, cotangent):
    """Returns `function(arrays)`, and the gradient of its first array times `cotangent`."""

    @jax.jit
    def run(arrays):
        def product(arrays):
            out = function(arrays)
            return jnp.vdot(jax.tree.leaves(out)[0], cotangent), out

        return jax.grad(product, has_aux=True)(arrays)[::-1]

    return run(arrays)


def activations(case):
    return {name: value for name, value in case.items() if name.startswith("act_")}
