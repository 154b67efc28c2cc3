import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxops
from tests.ops.reductions.oracle import LAYOUTS, winners

IMPLEMENTATIONS = ["llvm", "xla", "reference"]


def awkward_inputs(rng, shape):
    """Arrays of one shape, so that they share a compiled program."""
    ties = rng.integers(-3, 4, shape).astype(np.float32)
    yield rng.standard_normal(shape, np.float32)
    yield ties
    yield np.where(rng.random(shape) < 0.01, np.nan, ties)
    yield np.where(rng.random(shape) < 0.01, np.inf * np.sign(ties + 0.5), ties)
    yield rng.choice(np.float32([-0.0, 0.0]), shape)
    yield np.full(shape, -np.inf, np.float32)
    yield np.arange(ties.size, dtype=np.float32).reshape(shape)


@pytest.mark.parametrize(
    ("layout", "implementation"),
    [*((layout, "llvm") for layout in LAYOUTS), ("apart", "xla"), ("ragged_rows", "reference")],
)
def test_first_largest_or_first_nan_wins(rng, layout, implementation):
    shape, axis = LAYOUTS[layout]
    for x in awkward_inputs(rng, shape):
        values, indices = winners(x, axis, largest=True)
        result = jaxops.max_with_index(x, axis=axis, implementation=implementation)
        assert_array_equal(result.values, values)
        assert_array_equal(result.indices, indices)
        assert_array_equal(jaxops.min(-x, axis=axis, implementation=implementation), -values)


@pytest.mark.parametrize(
    ("layout", "mask_shape"),
    [
        ("small", (4, 5)),
        ("rows_of_whole_vectors", (9, 1)),
        ("ragged_rows", (7, 1031)),
        ("columns", (203, 1)),
        ("apart", (3, 1, 83)),
        ("all", (71,)),
    ],
)
def test_masked_elements_take_no_part(rng, layout, mask_shape):
    shape, axis = LAYOUTS[layout]
    for share in (0, 0.02, 0.6):
        where = rng.random(mask_shape) < share
        for x in awkward_inputs(rng, shape):
            x = np.where(where, -x, np.nan)
            values, indices = winners(x, axis, largest=False, where=where)
            result = jaxops.min_with_index(x, axis=axis, where=where)
            assert_array_equal(result.values, values)
            assert_array_equal(result.indices, indices)
            assert_array_equal(jaxops.max(-x, axis=axis, where=where), -values)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "int64", "uint64"])
@pytest.mark.usefixtures("x64")
def test_integers_are_compared_exactly(rng, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = rng.choice(np.array([low, low + 1, high - 1, high], dtype), (40, 130))
    x[:, 0] = low
    where = rng.random(x.shape) < 0.05
    values, indices = winners(x, 0, largest=True, where=where, identity=low)
    result = jaxops.max_with_index(x, axis=0, where=where)
    assert (result.values.dtype, result.indices.dtype) == (dtype, "int64")
    assert_array_equal(result.values, values)
    assert_array_equal(result.indices, indices)
    assert_array_equal(jaxops.min(x, axis=0), x.min(0))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "float8_e4m3fn"])
@pytest.mark.usefixtures("x64")
def test_floating_types_are_kept(rng, dtype):
    x = (1 + 4 * float(jnp.finfo(dtype).eps) * rng.standard_normal((40, 130))).astype(dtype)
    wide = x.astype(np.float64)
    result, largest = jaxops.min_with_index(x, axis=1), jaxops.max(x, axis=1)
    assert result.values.dtype == largest.dtype == dtype
    assert_array_equal(result.indices, wide.argmin(1))
    assert_array_equal(result.values.astype(float), wide.min(1))
    assert_array_equal(largest.astype(float), wide.max(1))


def test_a_mask_that_keeps_reduced_axes_from_merging(rng):
    x, where = rng.standard_normal((64, 70, 70), np.float32), rng.random((64, 1, 70)) < 0.5
    assert jaxops.max(x, where=where) == x.max(where=where, initial=-np.inf)


def test_index_is_exact_beyond_float32_integers():
    x = np.zeros(2**24 + 77, np.float32)
    x[[2**24 + 1, 2**24 + 3]] = 1
    assert jaxops.argmax(x) == 2**24 + 1


def test_argmax_with_nans_two_axes_and_a_mask():
    x = jnp.array([1, jnp.nan, 7, jnp.nan])
    assert jaxops.argmax(x) == jaxops.argmin(x) == 1
    assert jaxops.argmax(x.reshape(2, 2), axis=(0, 1), keepdims=True).tolist() == [[1]]
    assert jaxops.argmax(x, where=~jnp.isnan(x)) == 2
    assert jaxops.argmax(x).dtype == jnp.int32


def test_no_axes_and_no_slices():
    assert jaxops.max_with_index(3.0) == (3, 0)
    assert jaxops.argmin(jnp.ones((2, 1)), axis=()).tolist() == [[0], [0]]
    assert jaxops.argmax(jnp.ones((0, 3)), axis=1).shape == (0,)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_max_shares_its_gradient_and_an_index_takes_it_all(implementation):
    x, where = jnp.array([5, 1, 5, jnp.nan]), jnp.array([True, True, True, False])

    def gradient(op, where):
        first = lambda x: jax.tree.leaves(op(x, where=where, implementation=implementation))[0]  # noqa: E731
        return jax.grad(first)(x).tolist()

    assert gradient(jaxops.max, where) == [0.5, 0, 0.5, 0]
    assert gradient(jaxops.max_with_index, where) == [1, 0, 0, 0]
    assert gradient(jaxops.max_with_index, None) == [0, 0, 0, 1]
    assert gradient(jaxops.min, where & False) == [0, 0, 0, 0]
    assert gradient(jaxops.min_with_index, where & False) == [0, 0, 0, 0]


@pytest.mark.parametrize("op", ["max", "min", "argmax", "argmin", "max_with_index"])
def test_bad_arguments_are_named(op):
    op, x = getattr(jaxops, op), jnp.ones((2, 3))
    for error, message, call in [
        (ValueError, "repeated axis", functools.partial(op, x, axis=(1, -1))),
        (ValueError, "axis 2 is out of range", functools.partial(op, x, axis=2)),
        (TypeError, "axis must be an integer", functools.partial(op, x, axis=1.0)),
        (ValueError, "empty slice", functools.partial(op, x[:, :0], axis=1)),
        (TypeError, "x must be real", functools.partial(op, x * 1j)),
        (TypeError, "where must be boolean", functools.partial(op, x, where=x)),
        (ValueError, "where must broadcast", functools.partial(op, x, where=x.T > 0)),
        (ValueError, "implementation must be", functools.partial(op, x, implementation="fast")),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("length", [2, 4100])
@pytest.mark.parametrize("axis", [None, 1])
def test_the_gradient_finds_a_winner_that_xla_did_not_round(dtype, length, axis):
    x = jnp.ones((1, length), dtype).at[0, -1].set(2)
    ops = [
        jaxops.max,
        functools.partial(jaxops.vector_norm, ord=np.inf),
        lambda x, axis: -jaxops.min(-x, axis=axis),
    ]
    for op in ops:
        gradient = jax.jit(jax.grad(lambda x, op=op: op(jnp.tanh(x), axis=axis).sum()))(x)
        assert not gradient[0, :-1].any()
        np.testing.assert_allclose(float(gradient[0, -1]), 1 - np.tanh(2) ** 2, rtol=0.03)
