"""The matmul kernels against NumPy in float64, on each plan, at sizes that end within a tile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.core import cpu
from jaxops.core.cpu import override_cpu
from tests.llvm.kernels import PLANS
from tests.ops.quantized import assert_rounded, draw_weight
from tests.support import as_float64, assert_close

linear = functools.partial(jaxops.linear, implementation="llvm")


def check(rng, rows, outputs, inputs, stored, group=None, offset=False):
    """Runs both layouts: for a quantized weight the second is the backward pass."""
    x, d_y = (rng.normal(size=(rows, n)).astype("f") for n in (inputs, outputs))
    if "int" in stored:
        weight, exact = draw_weight(rng, (outputs, inputs), stored, group, offset)
        y, pull = jax.vjp(lambda x: linear(x, weight), x)
        actual = y, *pull(d_y)
    else:
        exact = as_float64(weight := rng.normal(size=(outputs, inputs)).astype(jnp.dtype(stored)))
        actual = linear(x, weight), linear(d_y, weight, inputs_first=True)
    (assert_rounded if "int" in stored else assert_product)(actual[0], x, exact)
    assert_product(actual[1], d_y, exact.T)


def assert_product(actual, x, weight):
    assert_close(actual, x @ weight.T)


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(
    "case",
    [(1, 131, 160, "int4", 32), (7, 50, 144, "uint8", 48, True), (15, 77, 75, "bfloat16")],
    ids=str,
)
def test_each_plan(plan, case, rng):
    with override_cpu(**PLANS[plan]):
        check(rng, *case)


@pytest.mark.parametrize(
    "case", [(1, 300, 576, "int4", 32), (3, 97, 256, "int8", 128), (150, 2100, 333, "float16")]
)
def test_unchecked_and_on_many_cores(case, rng, monkeypatch):
    monkeypatch.setattr(cpu, "cores", lambda: 16)
    with override_cpu(checked=False):
        check(rng, *case)


@pytest.mark.slow
@settings(max_examples=25)
@given(
    plan=st.sampled_from(list(PLANS)),
    rows=st.integers(1, 14),
    outputs=st.integers(1, 70),
    stored=st.sampled_from(["float32", "float8_e5m2", "int8", "int4", "uint4"]),
    group=st.sampled_from([None, 16, 32, 80, 128]),
    size=st.integers(1, 140),
    offset=st.booleans(),
)
def test_any_size(plan, rows, outputs, stored, group, size, offset):
    inputs = group * (size % 5 + 1) if group else size
    with override_cpu(**PLANS[plan]):
        check(np.random.default_rng(0), rows, outputs, inputs, stored, group, offset)


@pytest.mark.parametrize("stored", ["bfloat16", "int4"])
def test_a_weight_with_200000_inputs(stored, rng):
    check(rng, 2, 3, 200_000, stored, 32)


def test_weights_that_are_mapped_along_some_axes(rng):
    x, weight = rng.normal(size=(2, 3, 5, 20)).astype("f"), rng.normal(size=(3, 9, 20)).astype("f")
    actual = jax.vmap(jax.vmap(linear), (0, None))(x, weight)
    assert_close(actual, np.einsum("abri,boi->abro", as_float64(x), weight))


@pytest.mark.parametrize(
    ("plan", "dtype", "inputs", "group"),
    [("sse", "int4", 37, None), ("avx2", "int8", 96, 48), ("avx512", "int4", 96, 16)],
)
def test_quantizing_rounds_to_nearest(plan, dtype, inputs, group, rng):
    dense = rng.normal(size=(2, 5, inputs)).astype(jnp.bfloat16)
    with override_cpu(**PLANS[plan]):
        weight = jaxops.quantize_weight(dense, dtype, group_size=group, implementation="llvm")
    step = abs(as_float64(weight.scale)).repeat(group or inputs, -1)
    assert (abs(as_float64(weight.dequantize()) - as_float64(dense)) <= 0.50001 * step).all()
    formula = jaxops.quantize_weight(dense, dtype, group_size=group, implementation="reference")
    np.testing.assert_array_equal(weight.values, formula.values)
