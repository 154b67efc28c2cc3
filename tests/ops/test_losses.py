"""Both cross-entropies against their definition in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.xla.losses import products
from tests.backends import on
from tests.ops.losses import (
    OPTIONS,
    by_definition,
    check,
    check_cross_entropy,
    draw,
    linear_by_definition,
)
from tests.support import TRANSFORMATIONS, assert_close, check_transformation, retarget, temporaries


def through_a_layer(logits, labels, **options):
    """The same logits, as the bias of a layer for each row."""

    def one(bias, label):
        zeros = jnp.zeros((len(bias), 1), bias.dtype)
        return jaxops.linear_cross_entropy(zeros[0], zeros, label, bias, **options)

    return jax.vmap(one)(jnp.asarray(logits), jnp.asarray(labels))


either = pytest.mark.parametrize("loss", [jaxops.cross_entropy, through_a_layer])
each = on("llvm", "xla", "reference")


@each
@pytest.mark.parametrize("options", [{}, OPTIONS])
@pytest.mark.parametrize(("shape", "dtype"), [((3, 7, 1003), "float32"), ((50,), "bfloat16")])
def test_cross_entropy(shape, dtype, options, implementation, rng):
    check_cross_entropy(*draw(rng, shape, shape[-1], dtype), implementation, **options)


@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}])
def test_logits_that_are_many_enough_for_parts(options, rng):
    check_cross_entropy(*draw(rng, (3, 150257), 150257, "float32"), "llvm", **options)


def check_linear(rng, rows, classes, dtype="float32", ignored=0.3, implementation=None, **options):
    x, labels = draw(rng, (*rows, 24), classes, dtype, ignored)
    weight, bias = (rng.normal(size=s).astype(x.dtype) for s in [(classes, 24), classes])
    ours = functools.partial(jaxops.linear_cross_entropy, implementation=implementation)
    check(
        lambda x, w, b: ours(x, w, labels, b, **options),
        lambda x, w, b: linear_by_definition(x, w, labels, b, **options),
        x,
        weight,
        bias,
    )


@on("llvm", "xla")
@pytest.mark.parametrize(
    ("rows", "classes", "case"),
    [
        ((3, 333), 2500, {}),
        ((1100,), 2048, {"ignored": 0, **OPTIONS}),
        ((70,), 1030, {"dtype": "bfloat16", **OPTIONS}),
        ((70,), 30, {"dtype": "float16", "ignored": 0.9}),
        ((70,), 30, {"ignored": 1}),
        ((), 1, {"ignored": 0}),
        ((2, 0), 5, {}),
    ],
)
def test_linear_cross_entropy(rows, classes, case, rng):
    check_linear(rng, rows, classes, **case)


def test_the_reference_of_linear_cross_entropy(rng):
    check_linear(rng, (2, 9), 30, implementation="reference", **OPTIONS)


def test_float64(x64, rng):
    check_cross_entropy(*draw(rng, (4, 30), 30, "float64"), None, **OPTIONS)
    check_linear(rng, (70,), 1100, "float64", **OPTIONS)


@pytest.mark.slow
@pytest.mark.parametrize("target", [{"platform": "other"}, {"partitioned": True}])
def test_the_other_targets(target, monkeypatch, rng):
    retarget(monkeypatch, **target)
    check_linear(rng, (2, 301), 17000, "bfloat16", implementation="xla", **OPTIONS)


@on("xla")
def test_small_gradients_survive_float16_products(monkeypatch, rng):
    retarget(monkeypatch, platform="other")
    x, labels = draw(rng, (41, 8), 500, "float16")
    x, weight = x * 256, (rng.normal(size=(500, 8)) / 256).astype("float16")
    with jax.enable_x64(True):
        wide = x.astype(float), weight.astype(float)
        expected = jax.grad(lambda *xs: linear_by_definition(*xs, labels).sum() * 1e-6, 1)(*wide)
    total = lambda *xs: jaxops.linear_cross_entropy(*xs, labels).sum() * 1e-6  # noqa: E731
    assert_close(jax.grad(total, 1)(x, weight), expected)


@each
@either
@pytest.mark.parametrize(
    ("logits", "labels", "options", "expected"),
    [
        (np.log([[1, 1, 2], [1, 3, 4]]), [2, -100], {"label_smoothing": 0.3}, [0.83178, 0]),
        ([[1e8, 1e8]], [0], {}, [0.69315]),
        ([[1e8] * 1500], [1400], {"label_smoothing": 0.5}, [np.log(1500)]),
        (np.array([[8, 0]], jnp.bfloat16), [0], {}, [3.354e-4]),
        ([[-np.inf] * 2100 + [5, 5]] * 2, [2100, 0], {}, [0.69315, np.inf]),
        ([[0, -np.inf]], [0], {"label_smoothing": 0.1}, [np.inf]),
        ([[0, np.nan], [0, np.inf], [-np.inf] * 2], [0, 0, 0], {}, [np.nan] * 3),
        ([[0, 0]] * 4, [2, -1, 1, -100], {}, [np.nan, np.nan, 0.69315, 0]),
        ([[0, 0]] * 2, [0, -100], {"ignore_index": 0}, [0, np.nan]),
        ([[0] * 200], np.uint8([156]), {}, [np.log(200)]),  # -100 wraps round to this.
        ([[0, 0]], [0], {"logits_soft_cap": 1e300, "z_loss": 1}, [0.69315 + 0.69315**2]),
    ],
)
def test_hard_rows(logits, labels, options, expected, loss, implementation):
    logits = logits if getattr(logits, "dtype", None) == jnp.bfloat16 else np.float32(logits)
    call = functools.partial(loss, **options, implementation=implementation)
    actual = jax.jit(call)(logits, np.asarray(labels))
    assert actual.dtype == jnp.float32
    np.testing.assert_allclose(actual, expected, rtol=3e-4)


@on("llvm", "xla")
@either
def test_large_logits_and_classes_that_are_ruled_out_have_their_gradient(loss):
    logits = np.float32([[-np.inf] * 1030 + [1e8, 1e8]])
    total = lambda z, s: loss(z, np.array([1030]), label_smoothing=s).sum()  # noqa: E731
    assert_close(jax.jit(jax.grad(total))(logits, 0.0), np.array([[0] * 1030 + [-0.5, 0.5]]))


@each
@either
def test_a_soft_cap_leaves_a_class_ruled_out(loss, implementation):
    options = {"logits_soft_cap": 2.0, "implementation": implementation}
    losses = lambda z: loss(z, np.array([1, 0]), **options)  # noqa: E731
    logits = np.float32([[-np.inf, 0, 0]] * 2)
    values, pull = jax.vjp(losses, logits)
    assert_close(values, np.array([np.log(2), np.inf]))
    expected = np.array([[0, -0.5, 0.5], [-1, 0.5, 0.5]])
    assert_close(pull(np.ones(2, "f")), expected)
    assert_close(jax.jvp(losses, [logits], [np.eye(2, 3, 1, "f")])[1], np.array([-0.5, 0.5]))


def test_where_excuses_any_label_and_cotangent():
    logits, labels, where = np.float32([[0, 0], [np.nan, 1]]), [1, 7], np.array([True, False])
    losses, pull = jax.vjp(lambda z: jaxops.cross_entropy(z, labels, where=where), logits)
    assert_close(losses, np.array([np.log(2), 0]))
    assert pull(jnp.array([1, jnp.nan]))[0].tolist() == [[0.5, -0.5], [0, 0]]
    assert_close(jax.jit(lambda w: jaxops.cross_entropy(logits, labels, where=w))(where), losses)


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name, rng):
    x, labels = draw(rng, (150, 8), 40)
    weight, bias = (rng.normal(size=s).astype("f") for s in [(40, 8), 40])

    def losses(plain, linear, x, bias, z_loss, weight):
        options = OPTIONS | {"z_loss": z_loss}
        return plain(x, labels.clip(max=7), **options), linear(x, weight, labels, bias, **options)

    ours = functools.partial(losses, jaxops.cross_entropy, jaxops.linear_cross_entropy)
    expected = functools.partial(losses, by_definition, linear_by_definition)
    check_transformation(name, ours, expected, np.nan_to_num(x), bias, np.float32(0.1), weight)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_logits_are_never_held(dtype):
    x, weight = (jax.ShapeDtypeStruct((n, 576), dtype) for n in (8192, 49152))
    labels = jax.ShapeDtypeStruct((8192,), jnp.int32)
    total = lambda *arrays: jaxops.linear_cross_entropy(*arrays).sum()  # noqa: E731
    assert temporaries(jax.value_and_grad(total, (0, 1)), x, weight, labels) < 200 * 2**20


@pytest.mark.parametrize("rows", [(200,), (20, 10)])
def test_a_weight_that_vmap_shares_gets_one_gradient(rows):
    def total(x, weight, labels):
        return jax.vmap(jaxops.linear_cross_entropy, (0, None, 0))(x, weight, labels).sum()

    x, weight = (jax.ShapeDtypeStruct((*n, 576), jnp.float32) for n in (rows, [49152]))
    assert temporaries(jax.grad(total, (0, 1)), x, weight, np.zeros(rows, "i")) < 4 * weight.size


def test_gradients_through_two_maps(rng):
    x, labels = draw(rng, (3, 5, 4), 9)
    over_tokens = jax.vmap(jaxops.linear_cross_entropy, (0, None, 0))
    check(
        lambda x, w: jax.vmap(over_tokens, (1, None, 1), 1)(x, w, labels),
        lambda x, w: linear_by_definition(x, w, labels),
        x,
        rng.normal(size=(9, 4)).astype("f"),
    )


def test_nor_are_they_in_forward_mode():
    def tangent(x, weight, labels):
        return jax.jvp(lambda x: jaxops.linear_cross_entropy(x, weight, labels), [x], [x])

    x, weight = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (8192, 49152))
    assert temporaries(tangent, x, weight, np.zeros(8192, np.int32)) < 200 * 2**20


def test_ignored_tokens_cost_no_products(monkeypatch, rng):
    rows, logits = [], products._logits

    def counted(call, x, *layer):
        jax.debug.callback(lambda: rows.append(len(x)), ordered=True)
        return logits(call, x, *layer)

    monkeypatch.setattr(products, "_logits", counted)
    x, labels = draw(rng, (2001, 4), 10, ignored=0.9)
    jax.block_until_ready(jaxops.linear_cross_entropy(x, np.ones((10, 4), "f"), labels))
    jax.effects_barrier()
    assert 0 <= sum(rows) - (labels >= 0).sum() < 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": [0, 5]}, "labels must lie between 0 and 4.*got 5"),
        ({"labels": [0, 2**32]}, "labels must lie"),
        ({"labels": [0, -100], "ignore_index": None}, "labels must lie"),
        ({"labels": np.eye(2, 5, dtype=int)}, "labels must have shape .*one-hot"),
        ({"labels": [0.0, 1.0]}, "labels must be integers"),
        ({"where": [1, 0]}, "where must be boolean"),
        ({"where": [True] * 3}, "where must broadcast"),
        ({"label_smoothing": 1.5}, "label_smoothing must be between"),
        ({"z_loss": -1}, "z_loss must be"),
        ({"logits_soft_cap": 0}, "logits_soft_cap must be positive"),
    ],
)
def test_errors(options, message):
    x, options = np.ones((2, 5), "f"), {"labels": [0, 1]} | options
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.cross_entropy(x, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.linear_cross_entropy(x, np.ones((5, 5), "f"), **options)
