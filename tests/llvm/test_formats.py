"""Loads and stores of every code of each narrow type, against ml_dtypes."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.llvm.kernels import elementwise, own_and_bare

FLOAT8 = ("e4m3fn", "e5m2", "e4m3", "e3m4", "e4m3fnuz", "e5m2fnuz", "e4m3b11fnuz")
FLOATS = ["bfloat16", "float16", *(f"float8_{name}" for name in FLOAT8)]


def every_code(dtype):
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


@own_and_bare
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [*map(jnp.dtype, FLOATS)], ids=str)
def test_floats(dtype, plan):
    codes = every_code(dtype)
    numbers = codes.astype(np.float32)
    np.testing.assert_array_equal(elementwise(lambda x: x, codes, plan=plan), numbers)

    grid = np.unique(numbers[np.isfinite(numbers)])
    ties = (grid[1:].astype(np.float64) / 2 + grid[:-1] / 2).astype(np.float32)
    beside = [np.nextafter(ties, np.float32(end)) for end in (-np.inf, np.inf)]
    x = np.concatenate([numbers, ties, *beside, np.float32([3.4e38, -3.4e38, np.inf, np.nan])])
    expected = (x.clip(grid[0], grid[-1]) if dtype.itemsize == 1 else x).astype(dtype)
    stored = np.asarray(elementwise(lambda x: x, x, dtype=dtype, plan=plan))
    np.testing.assert_array_equal(stored.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "uint32"])
def test_integers(dtype, rng):
    x = rng.integers(-(2**31), 2**31, 101).astype(np.int32) * (np.arange(101, dtype="i4") % 3 > 0)
    stored = elementwise(lambda x: x, x, dtype=dtype)
    np.testing.assert_array_equal(stored, x.astype(dtype))
    wide = elementwise(lambda x: x.astype("float32"), stored)
    np.testing.assert_array_equal(wide, x.astype(dtype).astype(np.float32))
