"""`linear` against NumPy in float64, at sizes that end within a part or a strip."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.linear import _OP
from tests.backends import on, on_each
from tests.support import as_float64, assert_close, check_transformation, temporaries


def formula(x, weight, bias=0):
    return x @ weight.T + bias


@on_each(_OP, reference=False)
@pytest.mark.parametrize("rows", [(), (3, 3), (33,)])
@pytest.mark.parametrize(
    ("x_type", "weight_type", "result", "shape"),
    [
        ("float32", "float32", "float32", (37, 65)),
        ("float32", "bfloat16", "float32", (701, 1031)),
        ("float32", "int8", "float32", (5, 3)),
        ("float16", "int4", "float16", (9, 100)),
        ("bfloat16", "bfloat16", "bfloat16", (37, 576)),
        ("bfloat16", "float32", "float32", (1, 19)),
        ("float16", "bfloat16", "float32", (9, 100)),
        ("float16", "float8_e4m3fn", "float16", (37, 576)),
    ],
)
def test_values_and_types(rng, rows, x_type, weight_type, result, shape):
    x = rng.normal(size=(*rows, shape[1])).astype(x_type)
    weight, bias = (
        (3 * rng.normal(size=shape)).clip(-7, 7).astype(weight_type),
        rng.normal(size=shape[0]).astype(x_type),
    )
    actual = jaxops.linear(x, weight, bias), jaxops.linear(x, weight.T, bias, inputs_first=True)
    assert [y.dtype for y in actual] == [result] * 2
    assert_close(actual, [formula(*map(as_float64, (x, weight, bias)))] * 2)


@on_each(_OP, reference=False)
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_every_float8_number(dtype, rows):
    weight = np.arange(256, dtype=np.uint8).view(dtype)[:, None]
    actual = jaxops.linear(np.ones((rows, 1), np.float32), weight)
    np.testing.assert_array_equal(actual, np.tile(weight.astype(np.float32).T, (rows, 1)))


@on_each(_OP, reference=False)
@pytest.mark.parametrize("rows", [1, 8, 40])
def test_half_precision_accumulates_in_float32(rows):
    x = jnp.full((rows, 3000), 30, jnp.float16)
    assert (jaxops.linear(x, x[:1] / 30, jnp.float16([-60000])) == 30000).all()


@pytest.mark.parametrize(
    ("x_type", "weight_type", "value", "result"),
    [
        ("int8", "int8", 90, "int32"),
        ("uint8", "uint8", 255, "int32"),
        ("int16", "int16", -30000, "int32"),
        ("int4", "uint4", 7, "int32"),
        ("float8_e4m3fn", "float32", 448, "float32"),
    ],
)
def test_narrow_products_do_not_wrap(x_type, weight_type, value, result):
    actual = jaxops.linear(np.full(2, value, x_type), np.full((1, 2), value, weight_type))
    assert (actual.dtype, actual.tolist()) == (result, [2 * value**2])


@on_each(_OP, reference=False)
@pytest.mark.parametrize(("rows", "axis"), [(1, 1), (3, 0), (40, None)])
def test_a_quantized_weight_is_scaled_before_rounding(rows, axis, rng):
    x, dense = np.full((rows, 600), 9, "float16"), rng.random((5, 600)).astype("f")
    weight = jaxops.quantize(dense.T if axis == 0 else dense, jnp.int8, axis=axis)
    values, scale = map(as_float64, weight)
    exact = (values.T if axis == 0 else values) * scale[..., None]
    layer = functools.partial(jaxops.linear, weight=weight, inputs_first=axis == 0)
    actual, pull = jax.vjp(layer, x)
    assert actual.dtype == x.dtype
    assert_close(actual, formula(as_float64(x), exact))
    assert_close(pull(jnp.ones_like(actual)), np.ones((rows, 5)) @ exact)


def test_a_scale_for_each_input_is_refused():
    with pytest.raises(ValueError, match=r"weight.scale must.*axis=-1"):
        jaxops.linear(np.ones(3), jaxops.quantize(np.ones((2, 3)), jnp.int8, axis=0))


def test_a_nan_survives_quantizing_to_int8():
    values, scale = jaxops.quantize(np.float32([[4, np.nan, 2], [127, 0, -3]]), jnp.int8)
    np.testing.assert_array_equal(values * scale[:, None], [[np.nan] * 3, [127, 0, -3]])


@on("xla")
def test_a_weight_that_the_caller_transposes_is_read_as_it_is_stored(rng):
    x, kernel = (rng.normal(size=shape).astype("f") for shape in [(1, 576), (576, 1536)])
    program = jax.jit(lambda x, kernel: jaxops.linear(x, kernel.T))
    assert "optimization_barrier" not in program.lower(x, kernel).as_text()  # The plain product.
    assert_close(program(x, kernel), as_float64(x) @ kernel)


def test_integers_complex_numbers_and_empty_axes():
    assert jaxops.linear(np.int32([2**24 + 1, 1]), np.int8([[1, 2]])).tolist() == [2**24 + 3]
    assert jaxops.linear(np.complex64([1j]), np.float32([[2]])).tolist() == [2j]
    assert jaxops.linear(np.ones((2, 0)), np.ones((1, 0)), np.ones(1)).tolist() == [[1], [1]]
    assert jaxops.linear(np.ones((0, 2)), np.ones((3, 2))).shape == (0, 3)


@on("llvm")
@pytest.mark.parametrize(
    "name", ["vmap", "vmap_last", "vmap_grad", "grad_vmap", "hessian", "scan_checkpoint"]
)
def test_transformation(rng, name):
    x, bias, weight = (rng.normal(size=s).astype(np.float32) for s in [(2, 5), 3, (3, 5)])
    check_transformation(
        name,
        lambda x, b, w: jaxops.linear(x, w, b),
        lambda x, b, w: formula(x, w, b),
        x,
        bias,
        weight,
    )


@on_each(_OP, reference=False)
@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_few_rows_never_copy_the_weight(rows, dtype):
    x, weight = (
        jax.ShapeDtypeStruct((rows, 576), "float32"),
        jax.ShapeDtypeStruct((49152, 576), dtype),
    )
    assert temporaries(jaxops.linear, x, weight) < weight.size * weight.dtype.itemsize / 8


@pytest.mark.parametrize("mapped", [False, True])
def test_many_rows_get_the_plain_product(mapped):
    function = jax.vmap(jaxops.linear, (0, None)) if mapped else jaxops.linear
    text = jax.jit(function).lower(jnp.ones((256, 8)), jnp.ones((16, 8), jnp.bfloat16)).as_text()
    assert text.count("dot_general") == 1
    assert "optimization_barrier" not in text
    assert "while" not in text


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2, 3), (3, 4)], r"x must have shape \[..., 4\].*inputs_first=True"),
        ([(), (3, 4)], "x must have shape"),
        ([(3,), (3,)], "weight must have shape"),
        ([(3,), (4, 3), (3,)], "bias must have shape"),
    ],
)
def test_bad_input(shapes, message):
    with pytest.raises(ValueError, match=message):
        jaxops.linear(*map(functools.partial(np.ones, dtype=np.float32), shapes))
