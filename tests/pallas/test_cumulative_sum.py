"""The kernel of `cumulative_sum`, interpreted, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels import launch
from tests.support import assert_close

CASES = [
    ((9, 1300), "float32"),
    ((2, 3, 1001), "bfloat16"),
    ((2, 2304), "float16"),
    ((5, 36), "int32"),
]
pallas = functools.partial(jaxops.cumulative_sum, axis=-1, implementation="pallas")


def check(shape, dtype, rng):
    x = (rng.normal(size=shape) * 9).astype(jnp.dtype(dtype))
    if dtype != "int32":
        x[0, ..., 700], x[1, ..., -1] = np.inf, np.nan
    assert_close(pallas(x), x.astype(float).cumsum(-1))


@pytest.mark.smoke
@pytest.mark.every_jax
@pytest.mark.parametrize(("shape", "dtype"), CASES)
def test_results(shape, dtype, rng):
    with jaxops.interpret_kernels():
        check(shape, dtype, rng)


def test_under_vmap_and_grad():
    with jaxops.interpret_kernels():
        gradient = jax.vmap(jax.grad(lambda x: jnp.square(pallas(x)).sum()))(jnp.ones((3, 40)))
    assert_close(gradient, np.tile(2 * np.arange(40, 0, -1).cumsum()[::-1], (3, 1)))


@pytest.mark.parametrize("longest", [65_535, 5], ids=["slow axis", "fast axis"])
def test_nested_vmaps_share_an_axis_of_the_grid(longest, monkeypatch, rng):
    monkeypatch.setattr(launch, "MAX_GRID_YZ", longest)
    x = rng.normal(size=(2, 8, 3, 32)).astype(np.float32)
    with jaxops.interpret_kernels():
        assert_close(jax.vmap(jax.vmap(pallas, 1, 1))(x), x.astype(float).cumsum(-1))
