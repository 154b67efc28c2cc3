import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxops import reduce_tensor
from jaxops.enums import ReduceTensorOp
from tests.ops.reductions.oracle import winners
from tests.support import assert_close

# In the order of cuDNN's numbers.
FORMULAS = {
    "add": lambda x: x.sum(0),
    "mul": lambda x: x.prod(0),
    "min": lambda x: x.min(0),
    "max": lambda x: x.max(0),
    "amax": lambda x: np.abs(x).max(0),
    "avg": lambda x: x.mean(0),
    "norm1": lambda x: np.abs(x).sum(0),
    "norm2": lambda x: np.sqrt((x * x).sum(0)),
    "mul_no_zeros": lambda x: np.where(x == 0, 1, x).prod(0),
}
INDICES = {"indices": "flattened_indices"}


@pytest.mark.parametrize("shape", [(5, 7), (35, 130)])
@pytest.mark.parametrize(("number", "name"), list(enumerate(FORMULAS)))
def test_each_op_with_alpha_and_beta(rng, number, name, shape):
    x = (rng.uniform(0.8, 1.25, shape) * rng.choice([-1, 1], shape)).astype(np.float32)
    x[1, :2], x[:, 2], x[3, 3] = 0, 0, np.nan
    previous = rng.standard_normal(shape[1], np.float32)
    actual = reduce_tensor(x, number, axis=0, alpha=-2.5, beta=0.5, previous=previous)
    assert_close(actual, -2.5 * FORMULAS[name](x.astype(float)) + 0.5 * previous)


@pytest.mark.parametrize("name", FORMULAS)
def test_integers(name):
    x = np.array([[100, -3], [100, 0], [-7, 2]], np.int8)
    actual = reduce_tensor(x, name, axis=0)
    kept = dict.fromkeys(["min", "max", "amax"], "int8") | {"avg": "float32", "norm2": "float32"}
    assert actual.dtype == kept.get(name, "int32")
    assert_close(actual, FORMULAS[name](x.astype(int)))


@pytest.mark.parametrize("n", [3, 4100])
def test_most_negative_integer_has_the_largest_magnitude(n):
    x = np.full(n, 127, np.int8)
    x[2] = -128
    assert reduce_tensor(x, "amax", **INDICES) == (127, 2)
    assert reduce_tensor(x, "amax") == 127
    assert reduce_tensor(x, "norm1") == 127 * n + 1


def test_any_spelling_of_an_op_serves():
    spellings = [ReduceTensorOp.AMAX, 4, "Amax", "CUDNN_REDUCE_TENSOR_AMAX"]
    assert [reduce_tensor(jnp.array([1.0, -2.0]), op) for op in spellings] == [2] * 4


@pytest.mark.parametrize("shape", [(4, 6), (70, 67)])
@pytest.mark.parametrize(("op", "identity"), [("min", np.inf), ("max", -np.inf), ("amax", 0)])
def test_nans_can_be_passed_over(rng, op, identity, shape):
    x = rng.integers(-3, 4, shape).astype(np.float32)
    x[rng.random(shape) < 0.3], x[0], x[1], x[1, 0] = np.nan, np.nan, identity, np.nan
    keys = np.abs(x) if op == "amax" else x
    values, indices = winners(keys, 1, op != "min", where=~np.isnan(x), identity=identity)
    options = {"axis": 1, "nan_propagation": "not_propagate_nan"}
    actual = reduce_tensor(x, op, **INDICES, **options)
    assert_array_equal(actual.values, values)
    assert_array_equal(actual.indices, indices)
    assert_array_equal(reduce_tensor(x, op, **options), values)
    gradient = jax.grad(lambda x: reduce_tensor(x, op, **options).sum())(x)
    assert np.isfinite(gradient).all()
    assert not gradient[np.isnan(x)].any()


def test_other_ops_always_propagate_nan():
    assert jnp.isnan(reduce_tensor(jnp.array([1, jnp.nan]), "add", nan_propagation=0))


@pytest.mark.parametrize(("dtype", "length", "nothing"), [("uint8", 255, 255), ("int8", 128, -1)])
def test_narrow_index_types(dtype, length, nothing):
    x = jnp.stack([jnp.arange(length + 1.0), jnp.full(length + 1, jnp.nan)])
    options = {"axis": 1, "index_dtype": dtype, "nan_propagation": 0, **INDICES}
    indices = reduce_tensor(x[:, :length], "max", **options).indices
    assert (indices.dtype, indices.tolist()) == (dtype, [length - 1, nothing])
    with pytest.raises(ValueError, match="too narrow"):
        reduce_tensor(x, "max", **options)


def test_previous_is_not_read_where_beta_is_zero():
    def blend(beta, previous):
        return reduce_tensor(jnp.ones(3), "add", beta=beta, previous=previous)

    assert blend(0, jnp.nan) == jax.jit(blend)(0.0, jnp.nan) == 3
    assert jnp.isnan(blend(1, jnp.nan))
    assert jax.grad(blend, (0, 1))(0.0, 5.0) == (5, 0)


def test_alpha_applies_before_rounding():
    actual = reduce_tensor(jnp.full(4, 60000, jnp.float16), "add", alpha=0.125)
    assert (actual.dtype, actual) == (jnp.float16, 30000)
    assert reduce_tensor(jnp.array([1, 2]), "add", alpha=0.5) == 1.5


def test_amax_sends_the_sign_to_its_index():
    values = lambda x: reduce_tensor(x, "amax", **INDICES).values  # noqa: E731
    assert jax.grad(values)(jnp.array([1.0, -4.0, 4.0])).tolist() == [0, -1, 0]


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "indices exist for MIN, MAX and AMAX only", {"op": "add", **INDICES}),
        (ValueError, "median", {"op": "median"}),
        (TypeError, "index_dtype must be an integer", {"index_dtype": "float32", **INDICES}),
        (ValueError, "previous is None", {"beta": 1}),
        (ValueError, "previous must broadcast", {"beta": 1, "previous": np.ones(2)}),
        (ValueError, "alpha must be a scalar", {"alpha": np.ones(2)}),
        (ValueError, "empty slice", {"x": np.ones(0)}),
    ],
)
def test_bad_arguments_are_named(error, message, options):
    with pytest.raises(error, match=message):
        reduce_tensor(**{"x": np.ones(3), "op": "max", **options})


@pytest.mark.parametrize(
    ("dtype", "values", "options", "expected"),
    [
        ("int8", [0, 1], {"alpha": 300}, 127),
        ("int8", [0, 1], {"alpha": -300}, -128),
        ("int8", [0, 1], {"alpha": 300, "beta": -2, "previous": np.int8(100)}, 100),
        ("uint8", [0, 1], {"alpha": -1}, 0),
        ("int32", [0, 2**30 + 1], {"alpha": 4}, 2**31 - 1),
        ("int32", [0, 2**30 + 1], {"alpha": 3, "beta": -2, "previous": 2**30}, 2**30 + 3),
        ("uint32", [0, 5], {"beta": -1, "previous": np.uint32(6)}, 0),
    ],
)
def test_integers_saturate(dtype, values, options, expected):
    actual = reduce_tensor(np.array(values, dtype), "max", **options)
    assert (actual.dtype, int(actual)) == (dtype, expected)


def test_a_running_total_keeps_its_type():
    def step(total, x):
        return reduce_tensor(x, "add", beta=1, previous=total), None

    total, _ = jax.lax.scan(step, jnp.float32(0), jnp.ones((1000, 1), jnp.bfloat16))
    assert total == 1000
    assert reduce_tensor(jnp.ones(2, jnp.bfloat16), "add", beta=1, previous=1.0).dtype == "bfloat16"
