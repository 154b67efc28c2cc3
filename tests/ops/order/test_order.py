"""`sort`, `argsort` and `top_k` against Python's own stable sort."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.backends import on
from tests.support import check_transformation

SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]


def draw(rng, shape, dtype):
    """Has many ties, and every special value of the type."""
    x = rng.integers(-40, 40, shape).astype(dtype)
    if jnp.issubdtype(x.dtype, jnp.floating):
        limits = jnp.finfo(dtype)
        subnormal = float(limits.smallest_subnormal) * np.array([3, 1, -2])
        special = np.array([*SPECIAL, limits.max, limits.tiny, *subnormal], dtype)
    else:
        special = np.array(
            [0, 1] if x.dtype == bool else [np.iinfo(dtype).min, np.iinfo(dtype).max], dtype
        )
    return np.where(rng.random(shape) < 8 / max(shape), rng.choice(special, shape), x)


def in_order(x, axis, descending, where=True):
    def positions(row, kept):
        keys = [(v != v, 0 if v != v else v) for v in row.tolist()]
        order = sorted(np.flatnonzero(kept), key=keys.__getitem__, reverse=descending)
        return order + [-1] * (len(row) - len(order))

    rows, kept = (np.moveaxis(np.broadcast_to(a, x.shape), axis, -1) for a in (x, where))
    at = [positions(rows[i], kept[i]) for i in np.ndindex(rows.shape[:-1])]
    return np.moveaxis(np.reshape(at, rows.shape), -1, axis)


def assert_same(actual, expected):
    """Tells the two zeros apart."""
    assert actual.dtype == expected.dtype
    actual, expected = np.asarray(actual).astype(float), expected.astype(float)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


@on("llvm", "reference")
@pytest.mark.parametrize(
    ("dtype", "axis", "descending"),
    [
        ("float32", -1, False),
        ("float32", 0, True),
        ("bfloat16", 1, True),
        ("float16", -1, False),
        ("int32", -1, True),
        ("uint32", 1, False),
        ("bool", 0, True),
    ],
)
def test_sorting(dtype, axis, descending, implementation, rng):
    x = draw(rng, (37, 3, 70), jnp.dtype(dtype))
    options = {"axis": axis, "descending": descending, "implementation": implementation}
    for given in (x, np.where(x == 0, x.dtype.type(0), x)):  # A negative zero takes another path.
        at = in_order(given, axis, descending)
        np.testing.assert_array_equal(jaxops.argsort(given, **options), at)
        assert_same(jaxops.sort(given, **options), np.take_along_axis(given, at, axis))


def test_64_bits(x64, rng):
    x = draw(rng, (2, 90), np.float64) + rng.normal(size=90) * 1e-12
    at = in_order(x, 1, True)
    assert_same(jaxops.sort(x, descending=True), np.take_along_axis(x, at, 1))
    np.testing.assert_array_equal(jaxops.argsort(x, descending=True), at, strict=True)
    np.testing.assert_array_equal(jaxops.top_k(x, 9).indices, at[:, :9], strict=True)


@on("llvm", "xla", "reference")
@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("dtype", "size", "k", "masked"),
    [
        ("float32", 20011, 30, False),
        ("bfloat16", 4099, 25, True),
        ("float32", 700, 20, True),
        ("float16", 33, 33, True),
        ("int32", 2048, 3, False),
        ("int8", 1500, 9, True),
    ],
)
def test_top_k(dtype, size, k, masked, largest, implementation, rng):
    x = draw(rng, (4, size, 2), jnp.dtype(dtype))
    where = rng.random((4, size, 1)) < np.reshape([0, k / size / 2, 0.5, 1], (4, 1, 1))
    options = {"largest": largest, "where": where if masked else None}
    values, at = jaxops.top_k(x, k, axis=1, **options, implementation=implementation)
    expected = in_order(x, 1, largest, where | (not masked))[:, :k]
    np.testing.assert_array_equal(at, expected)
    bounds = (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    worst = x.dtype.type(bounds[not largest])
    assert_same(values, np.where(expected < 0, worst, np.take_along_axis(x, expected, 1)))


@pytest.mark.parametrize("masked", [False, True])
@on("xla")
def test_top_k_keeps_nan_from_xla(masked, monkeypatch, rng):
    given, top_k = [], jax.lax.top_k

    def watched(x, k):
        jax.debug.callback(lambda x: given.append(np.isnan(x).any()), x)
        return top_k(x, k)

    monkeypatch.setattr(jax.lax, "top_k", watched)
    x = draw(rng, (3, 1031), np.float32)
    where = rng.random(x.shape) < 0.01 if masked else True
    for each in (x, np.copysign(0, x), np.nan_to_num(x) + 0):
        at = jaxops.top_k(each, 16, where=where if masked else None).indices
        np.testing.assert_array_equal(at, in_order(each, 1, True, where)[:, :16])
    jax.effects_barrier()
    assert given
    assert not any(given)


@on("llvm", "reference")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float64", "complex64"])
def test_subnormal_numbers_are_in_order(dtype, x64):
    x = (np.array([3, 0, -0.0, 1, -2]) * float(jnp.finfo(dtype).smallest_subnormal)).astype(dtype)
    at = jaxops.argsort(x)
    assert at.tolist() == [4, 1, 2, 3, 0]
    assert np.asarray(jaxops.sort(x)).tobytes() == x[at].tobytes()


@pytest.mark.parametrize("name", ["vmap", "grad", "hessian"])
def test_transformations(name, rng):
    def weighted(sort, top_k, x):
        return sort(x, descending=True) * np.arange(300), top_k(x, 3)[0] * np.arange(3)

    ours = functools.partial(weighted, jaxops.sort, jaxops.top_k)
    stock = functools.partial(weighted, jnp.sort, jax.lax.top_k)
    check_transformation(name, ours, stock, rng.normal(size=(2, 300)).astype("f") / 300)


def test_a_value_that_is_missing_has_no_gradient():
    def total(x):
        return jnp.exp(jaxops.top_k(x, 3, where=np.array([False, True, False])).values).sum()

    assert jax.grad(total)(jnp.array([jnp.nan, 0, 5])).tolist() == [0, 1, 0]


def test_empty_axes():
    assert jaxops.sort(np.ones((0, 3))).shape == jaxops.argsort(np.ones((0, 3))).shape == (0, 3)
    assert jaxops.sort(np.ones((3, 0))).shape == jaxops.top_k(np.ones((3, 5)), 0)[1].shape == (3, 0)


@pytest.mark.parametrize("k", [-1, 4])
def test_k_must_fit(k):
    with pytest.raises(ValueError, match="k must be between 0 and the length of the axis, 3"):
        jaxops.top_k(np.ones(3), k)
