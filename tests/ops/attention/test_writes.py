"""`write_pages`, and writes to float8 caches of either layout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.backends import on
from tests.support import check_transformation

F8 = jnp.float8_e4m3fn


def same(actual, expected):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(np.asarray(actual).astype(float), expected.astype(float))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float8_e4m3fn", "float8_e5m2"])
@on("llvm", "reference")
def test_rows_land_in_their_slots_and_others_are_skipped(dtype, rng):
    pages = 9
    pool, update = (
        rng.integers(-8, 8, shape).astype(jnp.dtype(dtype))
        for shape in ((pages, 5, 3, 23), (7, 3, 23))
    )
    slots = np.array([7, -1, 5 * pages, 0, 5 * pages - 1, -6, 2**32 + 3])
    expected = pool.copy()
    expected.reshape(-1, 3, 23)[slots[[0, 3, 4]]] = update[[0, 3, 4]]
    kept = jnp.array(pool)
    same(jaxops.write_pages(kept, update, slots), expected)
    same(kept, pool)
    donating = jax.jit(jaxops.write_pages, donate_argnums=0)
    same(donating(kept, update, slots.clip(max=2**31 - 1)), expected)


@on("llvm", "reference")
def test_float8_saturates():
    update = np.float32([1e6, -np.inf, np.nan, 449])
    pool = jaxops.write_pages(jnp.zeros((2, 2), F8), update, np.arange(4))
    same(pool[:2].ravel(), np.array([448, -448, np.nan, 448], F8))


@pytest.mark.parametrize(
    ("axis", "position"), [(1, 5), (1, [-1, 62]), (2, [[0, 70, 9, 3] * 16]), (0, -1), (2, [1, 38])]
)
def test_a_float8_cache_is_written_as_any_other(axis, position, rng):
    cache = rng.integers(-8, 8, (2, 64, 40, 8)).astype(np.float32)
    update = 16 + 2 * np.take(cache, [0, 1], axis).clip(0)
    write = jax.jit(functools.partial(jaxops.update_cache, axis=axis))
    position = np.array(position)
    assert jaxops.explain(write, cache.astype(F8), update, position)[0].implementation == "llvm"
    expected = np.asarray(write(cache, update, position)).astype(F8)
    same(write(cache.astype(F8), update, position), expected)


def test_a_float8_write_maps_scans_differentiates_and_exports(rng):
    pool, slots = jnp.zeros((64, 16, 64), F8), np.array([[3, 40], [5, -1]])
    updates = rng.integers(-8, 8, (2, 2, 64)).astype(np.float32)

    def program(write, updates):
        mapped = jax.vmap(write, (None, 0, 0))(pool, updates, slots)
        scanned, _ = jax.lax.scan(lambda p, x: (write(p, *x), None), pool, (updates, slots))
        gradient = jax.grad(lambda x: write(pool, x, slots[1]).astype(float).sum())(updates[0])
        return mapped, scanned, gradient

    ours, plain = (
        jax.jit(
            functools.partial(program, functools.partial(jaxops.write_pages, implementation=name))
        )
        for name in (None, "reference")
    )
    exported = jax.export.deserialize(jax.export.export(ours)(updates).serialize()).call
    for function in (ours, exported):
        jax.tree.map(same, function(updates), jax.device_get(plain(updates)))


@pytest.mark.parametrize("dtype", [F8, jnp.int8, jnp.bfloat16])
@pytest.mark.parametrize(
    ("write", "shape"), [(jaxops.update_cache, (4, 1, 8, 64)), (jaxops.write_pages, (4, 8, 64))]
)
def test_a_donated_cache_is_not_copied(write, shape, dtype):
    cache = jax.ShapeDtypeStruct((4, 8192, 8, 64), dtype)
    lowered = jax.jit(write, donate_argnums=0).lower(cache, np.ones(shape, dtype), np.arange(4))
    assert "callback" not in lowered.as_text()  # It would miss the compilation cache.
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**20


def test_wild_places_write_nothing():
    cache, wild = jnp.zeros((3, 4, 5), F8), np.int32([-(2**31), 2**31 - 1, -2])
    assert not jax.jit(jaxops.write_pages)(cache, jnp.ones((3, 5)), wild).any()
    write = jax.jit(functools.partial(jaxops.update_cache, axis=1))
    assert not write(cache, jnp.ones((3, 2, 5)), wild).any()


def test_rows_that_share_a_slot_are_not_mixed():
    update = np.broadcast_to(np.arange(4096.0)[:, None] % 16, (4096, 1024))
    pool = jaxops.write_pages(jnp.zeros((1, 3, 1024), F8), update, np.arange(4096) % 3)
    assert (pool == pool[..., :1]).all()


def test_gradients(rng):
    def expected(pool, update):
        return pool.at[[1, 0], [1, 2]].set(update[::2])

    write = functools.partial(jaxops.write_pages, slots=[4, -1, 2])
    arrays = (rng.normal(size=shape).astype("f") for shape in ((2, 3, 4), (3, 4)))
    check_transformation("vmap_grad", write, expected, *arrays)


def test_errors():
    with pytest.raises(ValueError, match=r"update must have shape \(2, 4\)"):
        jaxops.write_pages(np.ones((2, 3, 4)), np.ones((2, 1, 4)), [0, 1])
    with pytest.raises(TypeError, match="slots must be integers"):
        jaxops.write_pages(np.ones((2, 3)), np.ones(1), [0.5])


@pytest.mark.parametrize(("stored", "number"), [("int8", 0.9), ("bool", 2), ("float32", 1j)])
def test_a_write_that_would_lose_part_of_each_number_raises(stored, number):
    cache = np.zeros((2, 3), stored)
    with pytest.raises(TypeError, match=rf"pages is {stored}.*jaxops\.quantize"):
        jaxops.write_pages(cache, [number], [0])
    with pytest.raises(TypeError, match=r"update\.astype\(cache\.dtype\)"):
        jaxops.update_cache(cache, [[number]] * 2, 0, axis=1)
