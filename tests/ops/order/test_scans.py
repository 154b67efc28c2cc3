"""Running totals, counts and segments against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.enums import ReduceTensorOp
from tests.backends import on
from tests.support import assert_close, assert_each_close, check_transformation

both = on("llvm", "reference")


@both
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((70_001,), None, "float32"),
        ((3, 4099), 1, "bfloat16"),
        ((2, 301, 515), 1, "float32"),
        ((3, 2000), 0, "float16"),
        ((5, 999, 3), -2, "int8"),
        ((40, 600), 0, "uint32"),
        ((4, 5), 1, "bool"),
    ],
)
def test_cumulative_sum(shape, axis, dtype, implementation, rng):
    x = (rng.random(shape) * 100).astype(jnp.dtype(dtype))
    totals = jaxops.cumulative_sum(
        x, axis=axis, include_initial=True, implementation=implementation
    )
    assert totals.dtype == {"int8": "int32", "bool": "int32"}.get(dtype, dtype)
    exact = np.cumsum(x.astype(float), axis)
    (assert_each_close if "float" in dtype else assert_close)(totals, np.insert(exact, 0, 0, axis))


@pytest.mark.parametrize("axis", [0, 1])
@both
def test_what_is_not_finite_never_spreads_back(axis):
    x = np.ones((600, 600), "f")
    x[5, 5], x[77, 77], x[77, 300], x[300, 77], x[599, 599] = (
        np.nan,
        np.inf,
        -np.inf,
        -np.inf,
        np.inf,
    )
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(jaxops.cumulative_sum(x, axis=axis), x.cumsum(axis))


@both
@pytest.mark.parametrize(("size", "lowest"), [(4000, 0), (70_001, 0), (4000, -0.3)])
def test_a_total_moves_as_its_term_does(size, lowest, implementation, rng):
    x = (rng.uniform(lowest, 1, size) ** 9 * (rng.random(size) < 0.5) / size).astype("f")
    steps = np.diff(jaxops.cumulative_sum(x, implementation=implementation), prepend=0)
    assert (steps * np.sign(x) >= 0).all()
    assert not steps[x == 0].any()


def test_small_terms_count_beside_a_large_total():
    x = np.ones((2000, 512), "f")
    x[0] = 2**25
    assert_each_close(jaxops.cumulative_sum(x, axis=0), x.astype(float).cumsum(0))


@pytest.mark.parametrize("name", ["vmap", "grad", "vmap_grad", "hessian"])
@pytest.mark.parametrize("axis", [0, 1])
def test_transformations_of_running_totals(name, axis, rng):
    ours, stock = (functools.partial(m.cumulative_sum, axis=axis) for m in (jaxops, jnp))
    check_transformation(name, ours, stock, rng.random((11, 530)).astype("f") / 530)


@pytest.mark.parametrize("name", ["any", "all", "count_nonzero"])
@pytest.mark.parametrize(
    ("dtype", "axis", "masked"),
    [("float32", 2, False), ("bool", (0, 2), True), ("int8", 1, True), ("complex64", None, False)],
)
def test_truth(name, dtype, axis, masked, rng):
    shares = np.reshape([0, 0.002, 0.998, 1], (4, 1, 1))
    x = (rng.random((4, 70, 613)) < shares).astype(dtype)
    x[1, 3, -1] = np.nan if x.dtype.kind in "fc" else 1
    where = rng.random((70, 613)) < 0.9 if masked else None
    numpy = getattr(np, "sum" if name == "count_nonzero" else name)
    expected = numpy(x != 0, axis, keepdims=True, where=True if where is None else where)
    actual = getattr(jaxops, name)(x, axis=axis, keepdims=True, where=where)
    assert actual.dtype == ("int32" if name == "count_nonzero" else bool)
    np.testing.assert_array_equal(actual, expected)


FORMULAS = {
    "ADD": lambda x: x.sum(0),
    "MUL": lambda x: x.prod(0),
    "MIN": lambda x: x.min(0, initial=np.inf),
    "MAX": lambda x: x.max(0, initial=-np.inf),
    "AMAX": lambda x: abs(x).max(0, initial=0),
    "AVG": lambda x: x.sum(0) / max(len(x), 1),
    "NORM1": lambda x: abs(x).sum(0),
    "NORM2": lambda x: (x * x).sum(0) ** 0.5 if len(x) else x.sum(0),
    "MUL_NO_ZEROS": lambda x: (x + (x == 0) * (1 - x)).prod(0),
}
IDS = np.array([3, 0, -1, 3, 5, 0, 3, 1, 99])


@pytest.mark.parametrize("op", [op.name for op in ReduceTensorOp])
@pytest.mark.parametrize("name", ["grad", pytest.param("hessian", marks=pytest.mark.slow), "vmap"])
def test_segments(op, name, rng):
    x = rng.normal(size=(9, 2)).astype("f")
    x[0, 0] = 0 if "MUL" in op else x[0, 0]

    def ours(x):
        spoilt = x + np.where((IDS < 0) | (IDS > 4), np.nan, 0)[:, None].astype("f")
        return jnp.clip(jaxops.segment_reduce(spoilt, IDS, op, num_segments=5), -9, 9)

    def expected(x):
        return jnp.clip(jnp.stack([FORMULAS[op](x[i == IDS]) for i in range(5)]), -9, 9)

    check_transformation(name, ours, expected, x)


@both
def test_the_first_winner_has_the_index_and_the_gradient():
    x, ids = jnp.array([7, 1, 7, 2, jnp.nan, -jnp.inf, 9]), [0, 0, 0, 1, 1, 3, 4]
    pick = functools.partial(jaxops.segment_reduce, op="max", num_segments=4, indices=1)
    expected = np.array([7, np.nan, -np.inf, -np.inf]), np.array([0, 4, -1, 5])
    assert_close(pick(x, ids, indices_are_sorted=True), expected)
    assert jax.grad(lambda x: pick(x, ids).values[0])(x).tolist() == [1, 0, 0, 0, 0, 0, 0]
    assert pick(x[:0], []).indices.tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("x", "op", "expected"),
    [
        (np.ones(1000, jnp.bfloat16), "add", 1000),
        (np.float32([3e20, 4e20]), "norm2", 5e20),
        (np.float32([3e-30, 4e-30]), "norm2", 5e-30),
        (np.float32([3e38, 0]), "norm2", 3e38),
        (np.float32([np.inf, 1]), "norm2", np.inf),
        (np.float16([6e4, 6e4]), "avg", 6e4),
        (np.int8([100, 100]), "add", 200),
        (np.int8([-128, 5]), "amax", 127),
        (np.int32([1, 2]), "avg", 1.5),
        (np.array([False, True]), "max", True),
    ],
)
@both
def test_hard_segments(x, op, expected):
    actual = jaxops.segment_reduce(x, np.zeros(len(x), np.uint8), op, num_segments=1)
    assert actual.dtype == jaxops.reduce_tensor(x, op).dtype
    assert_each_close(actual.astype("f"), np.array([expected], float))


@both
@pytest.mark.parametrize("op", ["ADD", "AVG", "NORM2"])
def test_a_long_segment_keeps_its_digits(op, implementation):
    x, ids = np.full(2_000_003, 0.3, "f"), (np.arange(2_000_003) % 1000 == 0).astype(np.int32)
    options = {"num_segments": 3, "implementation": implementation}
    actual, _ = jax.vjp(lambda x: jaxops.segment_reduce(x, ids, op, **options), x)
    assert_each_close(actual, np.array([FORMULAS[op](x[ids == i].astype(float)) for i in range(3)]))


@pytest.mark.parametrize("name", ["vmap_grad", "grad_vmap"])
def test_segments_of_many_blocks(name, rng):
    x, ids = rng.normal(size=(5000, 15)).astype("f"), rng.integers(-1, 5, 5000)
    ours = lambda x: jaxops.segment_reduce(x, ids, "avg", num_segments=4)  # noqa: E731
    expected = lambda x: jnp.stack([x[ids == i].mean(0) for i in range(4)])  # noqa: E731
    check_transformation(name, ours, expected, x)


def test_the_norm_of_zeros_has_a_gradient_of_zero():
    total = lambda x: jaxops.segment_reduce(x, [0, 0], "norm2", num_segments=2).sum()  # noqa: E731
    assert jax.grad(total)(jnp.zeros(2)).tolist() == [0, 0]


def test_an_id_beyond_32_bits_is_dropped():
    ids = np.array([2**32, 0, -(2**32)])
    assert jaxops.segment_reduce(np.ones(3), ids, "add", num_segments=1).tolist() == [1]
