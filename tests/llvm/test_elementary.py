"""The error bounds that the elementary functions state, against NumPy in float64."""

import numpy as np
import pytest

from jaxops.llvm.codegen import elementary
from tests.llvm.kernels import elementwise, own_and_bare

SPREAD = np.geomspace(1e-36, 1e38, 200_000)
SIGNED = np.concatenate([SPREAD, -SPREAD, np.linspace(-90, 90, 400_001)]).astype(np.float32)
SPECIAL = np.float32([np.nan, np.inf, -np.inf, 0, -1, 1, 200, -200])
# The function, its oracle, its bound, and where that holds.
FUNCTIONS = {
    "exp": (np.exp, 3e-7, lambda x: (x > -86.5) & (x < 88.7)),
    "expm1": (np.expm1, 3e-7, lambda x: x < 88.7),
    "tanh": (np.tanh, 4e-7, np.isfinite),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 4e-7, lambda x: x > -86.5),
    "log": (np.log, 2e-7, lambda x: x > 0),
    "log1p": (np.log1p, 4e-7, lambda x: (x > -1) & (x < 1e37)),
}


@own_and_bare
@pytest.mark.parametrize("name", FUNCTIONS)
def test_bounds_and_special_values(name, plan):
    oracle, bound, holds = FUNCTIONS[name]
    x = np.concatenate([SPECIAL, SIGNED[holds(SIGNED)]])
    with np.errstate(all="ignore"):
        expected = oracle(x.astype(np.float64))
        expected[: len(SPECIAL)] = expected[: len(SPECIAL)].astype(np.float32)
    actual = elementwise(getattr(elementary, name), x, plan=plan)
    np.testing.assert_allclose(actual, expected, rtol=bound, atol=0)


@own_and_bare
def test_the_exp_of_a_softmax(plan):
    x = SIGNED[(SIGNED < 0) & (SIGNED > -86.5)]
    edges = np.float32([0, -88.1, -1e30, -np.inf, np.nan])
    y = np.asarray(elementwise(elementary.softmax_exp, np.concatenate([edges, x]), plan=plan))
    np.testing.assert_array_equal(y[:5], [1, 0, 0, 0, np.nan])
    assert (abs(y[5:] / np.exp(x.astype(np.float64)) - 1) <= 3e-7 + 1e-7 * abs(x)).all()


def test_log_is_correctly_rounded_at_the_powers_of_two():
    x = np.float32(2.0 ** np.arange(-126, 128))
    expected = np.log(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_array_equal(elementwise(elementary.log, x), expected)
