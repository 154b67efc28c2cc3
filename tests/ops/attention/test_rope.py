import json
from pathlib import Path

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


@pytest.mark.parametrize(
    ("position", "traced"),
    [(1_000_003, True), (np.uint32(2**32 - 1), True), (2**32 + 1, False), (1e6 + 0.3, False)],
)
def test_far_positions(position, traced, rng):
    x = rng.normal(size=(1, 1, 128)).astype(np.float32)
    turned = (x[..., :64] + 1j * x[..., 64:]) * np.exp(
        1j * float(position) * 1e4 ** (-np.arange(64) / 64)
    )
    rope = jax.jit(jaxops.rope) if traced else jaxops.rope
    assert_close(rope(x, np.array([position])), np.concatenate([turned.real, turned.imag], -1))


def test_gradients_of_positions_and_frequencies(rng):
    def turned(x, positions, frequencies):
        y = (x[..., :2] + 1j * x[..., 2:]) * jnp.exp(1j * positions[:, None, None] * frequencies)
        return jnp.concatenate([y.real, y.imag], -1)

    arguments = [rng.normal(size=shape).astype(np.float32) for shape in [(3, 2, 4), 3, 2]]
    for name in ("vmap_grad", "hessian"):
        check_transformation(
            name, lambda x, p, f: jaxops.rope(x, p, frequencies=f), turned, *arguments
        )


# What transformers 5.27.1 gives for each config.
TRANSFORMERS = json.loads(
    (Path(__file__).parents[2] / "data/golden/rope_frequencies.json").read_text()
)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_frequencies_from_a_config(name):
    config, expected, factor = TRANSFORMERS[name].values()
    found = jaxops.rope_frequencies(config)
    np.testing.assert_allclose(found.frequencies, expected, rtol=2e-6)
    np.testing.assert_allclose(found.attention_factor, factor, rtol=1e-12)
    x = np.ones((1, 1, 2 * len(expected) + 2), np.float32)
    assert_close(
        jaxops.rope(x, 0, frequencies=found).ravel(), np.r_[[factor] * 2 * len(expected), 1, 1]
    )


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"head_dim": 8, "rope_scaling": {"type": "longrope"}}, "rope_type 'longrope'"),
        ({"head_dim": 8, "rope_scaling": {"type": "linear"}}, "needs 'factor'"),
        ({"hidden_size": 8}, "needs 'num_attention_heads'"),
        (
            {
                "head_dim": 8,
                "rope_parameters": {
                    "full_attention": {"rope_theta": 5},
                    "sliding_attention": {"rope_theta": 9},
                },
            },
            "layer_type",
        ),
    ],
)
def test_a_config_that_cannot_be_read(config, message):
    with pytest.raises(ValueError, match=message):
        jaxops.rope_frequencies(config)
