"""Compares values and types with array-api-strict, which the standard's own suite does not."""

import array_api_strict as strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jaxops
import jaxops.array_api as xp

FLOATS = ["float32", "float64"]
REAL = [*FLOATS, "int8", "int64", "uint8", "uint32"]
COMPLEX = ["complex64", "complex128"]
DTYPES = {
    "sum": REAL + COMPLEX,
    "prod": REAL + COMPLEX,
    "min": REAL,
    "max": REAL,
    "argmin": REAL,
    "argmax": REAL,
    "mean": FLOATS + COMPLEX,
    "var": FLOATS,
    "std": FLOATS,
    "vector_norm": FLOATS + COMPLEX,
}


@st.composite
def calls(draw, name):
    dtype = np.dtype(draw(st.sampled_from(DTYPES[name])))
    shape = draw(hnp.array_shapes(min_dims=1, max_dims=3, max_side=4))
    # Small whole numbers tie often, and their products stay in range.
    parts = draw(hnp.arrays(np.int8, (2, *shape), elements=st.integers(-2, 2), fill=st.nothing()))
    x = (parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)
    axis = st.none() | st.integers(-x.ndim, x.ndim - 1)
    options = {
        "axis": draw(axis if "arg" in name else axis | hnp.valid_tuple_axes(x.ndim, min_size=1)),
        "keepdims": draw(st.booleans()),
    }
    if name in ("var", "std"):
        options["correction"] = draw(st.sampled_from([0, 0.5]))
    if name == "vector_norm":
        options["ord"] = draw(st.sampled_from([2, 0, 1, 3, np.inf, -np.inf]))
    return x, options


@pytest.mark.parametrize("name", DTYPES)
@settings(max_examples=10)
@given(data=st.data())
def test_agrees_with_array_api_strict(name, data):
    x, options = data.draw(calls(name))
    ours, theirs = (m.linalg if name == "vector_norm" else m for m in (xp, strict))
    expected = np.from_dlpack(getattr(theirs, name)(strict.asarray(x), **options))
    with jax.enable_x64(True):
        actual = np.asarray(getattr(ours, name)(xp.asarray(x), **options))
    tolerance = 100 * np.finfo(actual.dtype).eps if actual.dtype.kind in "fc" else 0
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def test_reductions_are_ours_and_the_rest_is_jax_numpy():
    assert xp.linalg.vector_norm is jaxops.vector_norm
    assert [choice.op for choice in jaxops.explain(lambda x: xp.argmax(x, 0), np.ones(2))] == [
        "argmax"
    ]
    assert (xp.matmul, xp.linalg.svd, xp.fft) == (jnp.matmul, jnp.linalg.svd, jnp.fft)
    assert xp.__array_api_version__ == jnp.__array_api_version__
    assert xp.__array_namespace_info__().default_dtypes()["integral"] == jnp.int32
    assert {"sum", "matmul", "linalg"} <= set(dir(xp))
    assert not hasattr(xp, "no_such_function")
    assert xp.ones(2).__array_namespace__() is jnp


@pytest.mark.usefixtures("x64")
def test_types_that_jax_numpy_has_wrong():
    products = xp.cumulative_prod(xp.asarray([16, 16], dtype=xp.uint8))
    assert (products.dtype, products.tolist()) == (xp.uint64, [16, 256])
    position = xp.searchsorted(xp.asarray([1, 2, 2]), 2, side="right")
    assert (position.dtype, position) == (xp.int64, 3)


@pytest.mark.parametrize(
    ("name", "args", "kwargs"),
    [
        ("sum", [0], {}),
        ("sum", [None, None, None, True], {}),
        ("sum", [], {"initial": 5, "where": np.array([True, False, True])}),
        ("prod", [1, "int32"], {"promote_integers": False}),
        ("mean", [(0, 1), "float16"], {}),
        ("var", [], {"ddof": 1}),
        ("std", [1, None, None, 1, True], {}),
        ("var", [1], {"correction": 1, "ddof": 0}),
        ("max", [1], {"initial": 6}),
        ("min", [0, None, True], {}),
        ("argmax", [1], {"keepdims": None}),
        ("argmin", [], {"out": None}),
        ("any", [0], {"where": np.array([True, False, True])}),
        ("all", [1, None, True], {}),
        ("count_nonzero", [0, True], {}),
        ("sort", [None], {"kind": None, "descending": True}),
        ("sort", [0], {"stable": False}),
        ("argsort", [], {"axis": None}),
        ("argsort", [], {"dtype": "int16"}),
        ("cumulative_sum", [], {"axis": 1, "dtype": "int8", "include_initial": True}),
    ],
)
def test_it_stands_in_for_jax_numpy(name, args, kwargs):
    x = np.float32([[3, 0, 7], [0, 0, -2]])
    actual, expected = (getattr(module, name)(x, *args, **kwargs) for module in (xp, jnp))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, strict=True)
    if not args and name != "cumulative_sum":
        np.testing.assert_array_equal(getattr(xp, name)(a=x, **kwargs), actual)
