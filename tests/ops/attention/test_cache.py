import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from tests.backends import on
from tests.support import TRANSFORMATIONS, check_transformation


def by_loop(cache, update, positions, axis):
    cache, update = (np.moveaxis(x, axis, 1) for x in (cache.copy(), update))
    for row, start in enumerate(np.broadcast_to(positions, len(cache))):
        for t in range(update.shape[1]):
            if 0 <= start + t < cache.shape[1]:
                cache[row, start + t] = update[row, t]
    return np.moveaxis(cache, 1, axis)


@settings(max_examples=25)
@given(
    st.sampled_from([-3, -2]),
    st.integers(0, 6),
    st.integers(-7, 9) | st.lists(st.integers(-7, 9), min_size=2, max_size=2),
)
def test_traced_positions_drop_and_never_shift(axis, count, positions):
    rng, shape = np.random.default_rng(0), [2, 4, 4, 3]
    cache = rng.normal(size=shape).astype(np.float32)
    shape[axis] = count
    update = rng.normal(size=shape).astype(np.float32)
    write = jax.jit(jaxops.update_cache, static_argnames="axis")
    actual = write(cache, update, np.array(positions, np.int8), axis=axis)
    np.testing.assert_array_equal(actual, by_loop(cache, update, positions, axis))


@on("llvm", "reference")
def test_five_tokens_into_a_cache_of_three():
    cache, tokens = jnp.zeros((3, 1, 1)), jnp.arange(1.0, 6).reshape(5, 1, 1)
    with pytest.raises(ValueError, match="position 0 does not leave room for 5 tokens"):
        jaxops.update_cache(cache, tokens, 0)
    np.testing.assert_array_equal(jax.jit(jaxops.update_cache)(cache, tokens, 0).ravel(), [1, 2, 3])


def test_keeps_the_type_of_the_cache():
    out = jaxops.update_cache(jnp.zeros((3, 1, 1), jnp.bfloat16), jnp.ones((1, 1, 1)), 2)
    assert out.dtype == jnp.bfloat16
    np.testing.assert_array_equal(out.ravel(), [0, 0, 1])


@pytest.mark.parametrize("position", [np.int32(5), np.array([5, 9], np.int32)])
def test_a_donated_cache_is_updated_in_place(position):
    cache, update = jnp.zeros((2, 1024, 4, 8)), jnp.ones((2, 1, 4, 8))
    program = (
        jax.jit(jaxops.update_cache, donate_argnums=0).lower(cache, update, position).compile()
    )
    memory = program.memory_analysis()
    assert memory.alias_size_in_bytes == cache.nbytes
    assert memory.temp_size_in_bytes < cache.nbytes / 16


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformation(transformation, rng):
    def spliced(cache, update):
        return jnp.concatenate([cache[:, :1], update, cache[:, 3:]], 1)

    arrays = [rng.normal(size=(2, n, 1, 3)).astype(np.float32) for n in (5, 2)]
    check_transformation(
        transformation, lambda *a: jaxops.update_cache(*a, [1, 1]), spliced, *arrays
    )


@pytest.mark.parametrize(
    ("shape", "position", "message"),
    [
        ((2, 4, 3), 0, "update must have the cache's shape"),
        ((2, 1, 4, 3), [0, 1, 2], "position must broadcast"),
        ((2, 1, 4, 3), -1, "position -1 does not leave room"),
    ],
)
def test_bad_input(shape, position, message):
    with pytest.raises(ValueError, match=message):
        jaxops.update_cache(jnp.zeros((2, 5, 4, 3)), jnp.zeros(shape), position)


@pytest.mark.parametrize(
    ("dtype", "update", "expected"),
    [
        ("float8_e4m3fn", [500.0, -1e9, np.inf, np.nan, 1.5], [448, -448, 448, np.nan, 1.5]),
        ("float8_e4m3fn", [500, -500], [448, -448]),
        ("float8_e5m2", [1e6, -np.inf], [57344, -57344]),
        ("float16", [1e5, -1e5, np.inf, np.nan], [65504, -65504, np.inf, np.nan]),
        ("int8", [300, -300, 7], [127, -128, 7]),
        ("uint8", [300, -1], [255, 0]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_write_saturates(dtype, update, expected):
    written = jaxops.update_cache(jnp.zeros(len(update), dtype), jnp.array(update), 0, axis=0)
    np.testing.assert_array_equal(np.asarray(written).astype(float), expected)
