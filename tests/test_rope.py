import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import TRANSFORMATIONS, assert_close, check_transformation

POSITIONS = np.array([[0, 1, 2], [7, 30, 5]])


def rotations(size, frequencies, interleaved):
    """Returns `[B, T, H, H]`: the rotation matrix of each position."""
    matrices = np.tile(np.eye(size), (*POSITIONS.shape, 1, 1))
    for i, frequency in enumerate(frequencies):
        a, b = (2 * i, 2 * i + 1) if interleaved else (i, i + len(frequencies))
        matrices[..., a, a] = matrices[..., b, b] = np.cos(POSITIONS * frequency)
        matrices[..., b, a] = np.sin(POSITIONS * frequency)
        matrices[..., a, b] = -matrices[..., b, a]
    return matrices


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("size", "given"), [(8, None), (7, [1.0, 0.25])])
def test_against_rotation_matrices(size, given, interleaved, dtype, rng):
    x = rng.normal(size=(2, 3, 2, size)).astype(dtype)
    matrices = rotations(size, given or [500 ** (-i / 4) for i in range(4)], interleaved)
    with jax.enable_x64(dtype == np.float64):
        actual = jaxops.rope(x, POSITIONS, base=500, frequencies=given, interleaved=interleaved)
        assert actual.dtype == dtype
        assert_close(actual, np.einsum("btij,btnj->btni", matrices, x.astype(np.float64)))


def test_half_precision_keeps_far_positions_apart():
    out = jaxops.rope(jnp.array([[[1, 0]]], jnp.bfloat16), [100_001])
    assert_close(out.ravel(), np.array([np.cos(100_001), np.sin(100_001)]))


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformation(transformation, rng):
    matrices = rotations(4, [1, 0.01], False)
    check_transformation(
        transformation,
        lambda x: jaxops.rope(x, POSITIONS),
        lambda x: jnp.einsum("btij,btnj->btni", matrices, x),
        rng.normal(size=(2, 3, 2, 4)).astype(np.float32),
    )


@pytest.mark.parametrize(
    ("shape", "keywords", "message"),
    [
        ((3, 4), {}, "x must have shape"),
        ((2, 3, 1, 5), {}, "odd head size 5"),
        ((2, 4, 1, 4), {}, "positions must broadcast"),
        ((2, 3, 1, 4), {"frequencies": np.ones(3)}, "frequencies must have shape"),
        ((2, 3, 1, 4), {"base": 0}, "base must be positive"),
    ],
)
def test_bad_input(shape, keywords, message):
    with pytest.raises(ValueError, match=message):
        jaxops.rope(jnp.ones(shape), POSITIONS, **keywords)
