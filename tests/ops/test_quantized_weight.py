"""Quantized weights against NumPy in float64, and against the `gguf` package."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import QuantizedWeight
from jaxops.ops.linear import _QUANTIZED_OP
from tests.backends import on, on_each
from tests.ops.quantized import draw_weight
from tests.support import as_float64, assert_close, check_transformation, temporaries

GGUF = {"int8": "Q8_0", "int4": "Q4_0"}
both_widths = pytest.mark.parametrize("dtype", GGUF)


def through_gguf(weight, dtype):
    """Returns the file's bytes, and what they stand for."""
    gguf = pytest.importorskip("gguf")
    kind = gguf.GGMLQuantizationType[GGUF[dtype]]
    return (stored := gguf.quantize(weight, kind)), gguf.dequantize(stored, kind)


@on_each(_QUANTIZED_OP)
@pytest.mark.parametrize(
    ("rows", "x_type", "shape", "form"),
    [
        ((), "float32", (700, 576), ("int4", 32)),
        ((2, 3), "bfloat16", (37, 96), ("uint4", 48, True, "float32")),
        ((40,), "float16", (9, 33), ("int4", None, False, "bfloat16")),
        ((5,), "float32", (37, 256), ("int8", 128, True)),
    ],
)
def test_values_and_gradient(rows, x_type, shape, form, rng):
    weight, exact = draw_weight(rng, shape, *form)
    x, d_y = (rng.normal(size=(*rows, n)).astype(jnp.dtype(x_type)) for n in shape[::-1])
    bias = rng.normal(size=shape[0]).astype("f")
    y, pull = jax.vjp(lambda x, weight: jaxops.linear(x, weight, bias), x, weight)
    d_x, d_weight = pull(d_y)
    assert (weight.shape, y.dtype, d_x.dtype) == (shape, x.dtype, x.dtype)
    assert_close((y, d_x), (as_float64(x) @ exact.T + bias, as_float64(d_y) @ exact))
    assert not d_weight.scale.any()
    assert_close(weight.dequantize(), exact)


@on("llvm", "reference")
@both_widths
@pytest.mark.parametrize("kind", ["standard_normal", "uniform", "laplace", "standard_cauchy"])
def test_the_error_is_no_larger_than_gguf_s(kind, dtype, rng):
    weight = getattr(rng, kind)(*(-1, 1) * (kind == "uniform"), size=(256, 256)).astype("f")
    largest = abs(weight).reshape(256, -1, 32).max(-1).repeat(32, -1)
    ours = (jaxops.quantize_weight(weight, dtype).dequantize() - weight) / largest
    theirs = (through_gguf(weight, dtype)[1] - weight) / largest
    assert np.square(ours).mean() < np.square(theirs).mean()
    assert abs(ours).max() <= abs(theirs).max()


@both_widths
def test_gguf_s_blocks_are_taken_as_they_are(dtype, rng):
    stored, expected = through_gguf(rng.normal(size=(5, 96)).astype("f"), dtype)
    blocks = stored.reshape(5, 3, -1)
    scale, body = blocks[..., :2].copy().view("float16")[..., 0], blocks[..., 2:]
    halves = np.concatenate([body & 15, body >> 4], -1).astype("int8") - 8
    values = body.view("int8") if dtype == "int8" else halves
    weight = QuantizedWeight.from_values(values.reshape(5, 96), scale, dtype=dtype)
    np.testing.assert_array_equal(weight.dequantize(), expected)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(weight)) == stored.nbytes


@on("llvm", "xla")
@both_widths
def test_zeros_extremes_and_nan(dtype, rng):
    base, x = rng.normal(size=64).astype("f"), rng.normal(size=64).astype("f") / 1000
    factors = np.float32([1, 2.0**-100, 2.0**100, 0, 1])[:, None]
    dense = base * factors
    dense[4, 40] = np.nan
    weight = jaxops.quantize_weight(dense, dtype)
    found, y = np.array(weight.dequantize()), np.array(jaxops.linear(x, weight))
    np.testing.assert_array_equal(found[:4], found[0] * factors[:4])
    np.testing.assert_array_equal(np.isnan(found[4]), np.arange(64) >= 32)
    np.testing.assert_allclose(y, as_float64(found) @ x, rtol=1e-3)


@on("llvm", "xla")
def test_nan_and_infinity_in_x_show(rng):
    weight = QuantizedWeight.from_values([[1] * 32, [-2] * 32], [[1.0], [1.0]], dtype="int4")
    x = np.ones((4, 32), "f")
    x[0, 3], x[1, 30], x[2] = np.nan, np.inf, 0
    expected = [[np.nan] * 2, [np.inf, -np.inf], [0, 0], [32, -64]]
    np.testing.assert_allclose(jaxops.linear(x, weight), expected, rtol=1e-6)


@on("llvm")
@pytest.mark.parametrize("name", ["vmap", "vmap_grad", "grad_vmap", "hessian", "scan_checkpoint"])
def test_transformation(name, rng):
    weight, exact = draw_weight(rng, (3, 16), "int4", offset=True)
    # Rounding changes none of these numbers.
    x, bias = (rng.integers(-1, 2, s).astype("f") / 16 for s in [(2, 16), 3])
    formula = lambda x, b: x @ exact.T.astype("f") + b  # noqa: E731
    check_transformation(name, lambda x, b: jaxops.linear(x, weight, b), formula, x, bias)


@on("llvm", "xla")
def test_stacked_weights_are_mapped_and_scanned(rng):
    weight = jaxops.quantize_weight(rng.normal(size=(3, 32, 32)).astype("f"), "int4")
    x, dense = rng.normal(size=(2, 32)).astype("f"), as_float64(weight.dequantize())
    expected = np.einsum("ri,loi->lro", x, dense)
    assert_close(jax.vmap(jaxops.linear, (None, 0))(x, weight), expected)
    assert_close(jax.lax.map(functools.partial(jaxops.linear, x), weight), expected)


@on("llvm", "xla")
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize("quantize", [jaxops.quantize_weight, jaxops.quantize])
def test_neither_pass_holds_the_weight_dequantized(quantize, rows):
    dense = jax.ShapeDtypeStruct((4096, 4096), "float32")
    weight = jax.eval_shape(lambda w: quantize(w, jnp.int8), dense)
    gradient = jax.grad(lambda x, weight: jnp.sin(jaxops.linear(x, weight)).sum())
    assert temporaries(gradient, jax.ShapeDtypeStruct((rows, 4096), "float32"), weight) < 2**23


@on("llvm", "xla", "reference")
@pytest.mark.parametrize("form", [("uint4", 16, True), ("int8", None)])
def test_the_loss_takes_one(form, rng):
    weight, exact = draw_weight(rng, (2300, 48), *form)
    x, labels = rng.normal(size=(35, 48)).astype("f") / 500, rng.integers(2300, size=35)
    loss, pull = jax.vjp(lambda x: jaxops.linear_cross_entropy(x, weight, labels), x)
    logits = as_float64(x) @ exact.T
    total = np.logaddexp.reduce(logits, -1)
    assert_close(loss, total - logits[np.arange(35), labels])
    assert_close(pull(jnp.ones(35))[0], np.exp(logits - total[:, None]) @ exact - exact[labels])


@on("llvm", "xla")
def test_the_loss_does_not_hold_the_weight_dequantized():
    quantize = functools.partial(jaxops.quantize_weight, dtype="int4")
    weight = jax.eval_shape(quantize, jax.ShapeDtypeStruct((49152, 576), "float32"))
    gradient = jax.grad(lambda x, w: jaxops.linear_cross_entropy(x, w, np.zeros(64, int)).sum())
    assert temporaries(gradient, jax.ShapeDtypeStruct((64, 576), "float32"), weight) < 2**25


def test_the_stored_form_is_stable():
    weight = QuantizedWeight.from_values([[1, -2, 7]], np.float16([[0.5]]), dtype="int4")
    assert weight.values.view("uint8").tolist() == [[0xE1, 0x07]]
    assert (weight.offset, weight.bits, weight.inputs) == (None, 4, 3)
    assert b"jaxops.ops.quantized_weight" in (stored := pickle.dumps(weight))
    assert pickle.loads(stored).dequantize().tolist() == [[0.5, -1, 3.5]]


def test_traced_values_are_clamped_and_empty_axes_work():
    make = jax.jit(functools.partial(QuantizedWeight.from_values, dtype="int4"))
    assert make(jnp.array([[-300, 9]]), jnp.ones((1, 1))).dequantize().tolist() == [[-8, 7]]
    for outputs, inputs in [(0, 32), (2, 0)]:
        weight = jaxops.quantize_weight(np.ones((outputs, inputs), "f"), "int4")
        assert jaxops.linear(np.ones(inputs, "f"), weight).tolist() == [0] * outputs


ONES = np.ones((2, 32), "f")


def small():
    return jaxops.quantize_weight(ONES, "int8")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.quantize_weight(ONES, "float16"), "dtype must be one of int8, int4"),
        (lambda: jaxops.quantize_weight(ONES[0], "int8"), "weight must have shape"),
        (lambda: jaxops.quantize_weight(ONES, "int8", group_size=8), "group_size must"),
        (lambda: jaxops.quantize_weight(ONES, "int8", group_size=48), "divides I = 32"),
        (lambda: QuantizedWeight.from_values([[8]], [[1.0]], dtype="int4"), "unsigned dtype"),
        (lambda: QuantizedWeight.from_values(ONES, ONES[:, :1], dtype="int4"), "values must be"),
        (lambda: QuantizedWeight.from_values([[1]], [1.0], dtype="int4"), "scale must have"),
        (lambda: QuantizedWeight.from_values([[1]], [[1.0]], [1.0], dtype="int4"), "offset must"),
        (lambda: jaxops.linear(ONES, small(), inputs_first=True), "inputs_first must be False"),
        (lambda: jaxops.linear(ONES.T, small()), "weight.T to quantize_weight"),
        (lambda: jax.tree.map(np.float32, small()).dequantize(), "weight.values must be int8"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
