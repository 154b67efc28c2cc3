"""`expert_linear` and `ragged_dot` against the formula that gathers a weight for each row."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import cpu
from jaxops.ops.experts import _PRODUCT
from tests.backends import on, on_each
from tests.llvm.kernels import BARE, PLANS
from tests.ops.quantized import draw_weight
from tests.support import (
    as_float64,
    assert_close,
    check_transformation,
    quick_jit,
    retarget,
    temporaries,
)

every_backend, fast_backends = on_each(_PRODUCT), on_each(_PRODUCT, reference=False)
WILD = np.array([-1, 2**31 - 1, -(2**31)], np.int32)


def oracle(x, weight, experts, bias=None, inputs_first=False):
    valid = (experts >= 0) & (experts < len(weight))
    ids = jnp.where(valid, experts, 0)
    y = (x[..., None, :] * jnp.asarray(weight.mT if inputs_first else weight)[ids]).sum(-1)
    return jnp.where(valid[..., None], y if bias is None else y + jnp.asarray(bias)[ids], 0)


def with_gradients(function, arrays, *others):
    y, pull = jax.vjp(lambda arrays: function(*arrays[:2], *others, *arrays[2:]), arrays)
    return y, pull((np.arange(y.size) % 7 - 3).reshape(y.shape).astype(y.dtype))[0]


def expect(arrays, experts, **options):
    with jax.enable_x64(True):
        function = functools.partial(with_gradients, functools.partial(oracle, **options))
        return quick_jit(function)(jax.tree.map(as_float64, arrays), experts)


def compiled(**options):
    op = functools.partial(jaxops.expert_linear, **options)
    return quick_jit(functools.partial(with_gradients, op))


def draw(rng, *shapes, dtype="float32"):
    return [rng.normal(size=shape).astype(jnp.dtype(dtype)) for shape in shapes]


def routings(rng, shape, count):
    """Yields random ids with wild ones among them, then one expert for all, and then none."""
    ids = rng.integers(count + 1, size=shape, dtype=np.int32)
    ids.flat[:3] = WILD
    yield from (ids, np.full_like(ids, count - 1), np.full_like(ids, count))


@every_backend
@pytest.mark.parametrize(
    ("rows", "k", "count", "inputs_first"), [(150, 2, 3, False), (2, 3, 13, True)]
)
def test_results_and_gradients(rows, k, count, inputs_first, rng):
    shape = (count, 19, 101) if inputs_first else (count, 101, 19)
    arrays = draw(rng, (rows, 1, 19), shape, (count, 101))
    function = compiled(inputs_first=inputs_first)
    for ids in routings(rng, (rows, k), count):
        assert_close(function(arrays, ids), expect(arrays, ids, inputs_first=inputs_first))


@on("llvm")
@pytest.mark.parametrize(
    ("plan", "dtype"),
    [
        pytest.param(BARE, "float16", marks=pytest.mark.slow),
        (PLANS["avx512"], "bfloat16"),
        ({**PLANS["avx2"], "checked": False}, "float32"),
    ],
)
def test_each_plan(plan, dtype, rng):
    arrays, ids = draw(rng, (90, 263), (2, 99, 263), dtype=dtype), next(routings(rng, 90, 2))
    with cpu.override_cpu(**plan):
        assert_close(compiled()(arrays, ids), expect(arrays, ids))


@on("xla")
@pytest.mark.parametrize("target", [{"platform": "other"}, {"partitioned": True}], ids=str)
def test_the_forms_for_other_targets(target, rng, monkeypatch):
    retarget(monkeypatch, **target)
    jax.clear_caches()
    arrays, function = draw(rng, (37, 5), (3, 7, 5)), compiled()
    for ids in routings(rng, 37, 3):
        assert_close(function(arrays, ids), expect(arrays, ids))
    jax.clear_caches()


@every_backend
@pytest.mark.parametrize(
    ("dtype", "rows", "offset"),
    [("int4", 3, False), pytest.param("uint8", 140, True, marks=pytest.mark.slow)],
)
def test_a_quantized_weight(dtype, rows, offset, rng):
    weight, exact = draw_weight(rng, (4 if offset else 7, 50, 96), dtype, 32, offset)
    x, ids = rng.integers(-1, 2, (rows, 96)).astype("f"), rng.integers(-1, 4, rows)  # x is exact.

    def layer(x, _, ids):
        return jaxops.expert_linear(x, weight, ids)

    y, (d_x, _) = quick_jit(functools.partial(with_gradients, layer))([x, 0.0], ids)
    expected, (gradient, _) = expect([x, exact], ids)
    assert_close((y, d_x), (expected, gradient))


@every_backend
def test_what_is_not_chosen_may_hold_nan(rng):
    arrays, ids = draw(rng, (5, 3), (4, 2, 3), (4, 2)), np.array([2, -1, 1, 4, 2])
    spoilt = jax.tree.map(np.copy, arrays)
    spoilt[0][[1, 3]] = spoilt[1][[0, 3]] = spoilt[2][[0, 3]] = np.nan
    function = compiled()
    jax.tree.map(np.testing.assert_array_equal, function(spoilt, ids), function(arrays, ids))
    spoilt[0][2, 0] = np.nan
    y, (_, d_weight, _) = function(spoilt, ids)
    assert np.isnan(y).all(1).tolist() == [False, False, True, False, False]
    assert np.isnan(d_weight).any((1, 2)).tolist() == [False, True, False, False]


@fast_backends
def test_ragged_dot(rng):
    arrays = draw(rng, (40, 9), (4, 9, 21))
    ours, stock = (
        quick_jit(functools.partial(with_gradients, op))
        for op in (jaxops.ragged_dot, jax.lax.ragged_dot)
    )
    for sizes, clamped in [
        ([7, 0, 20, 13], None),
        ([0, 3, 0, 1], None),
        ([30, 5, 30, 5], [30, 5, 5, 0]),
        ([-(2**31), 2, 2**31 - 1, 2**31 - 1], [0, 2, 38, 0]),
    ]:
        assert_close(ours(arrays, np.int32(sizes)), stock(arrays, np.int32(clamped or sizes)))


def test_traced_sizes_whose_sum_would_wrap():
    count = 2**16
    rhs = jnp.arange(1.0, count + 1).reshape(-1, 1, 1)
    y = quick_jit(jaxops.ragged_dot)(jnp.ones((count, 1)), rhs, jnp.full(count, count))
    assert (y == 1).all()


@pytest.mark.parametrize("axis", range(4))
def test_an_empty_axis(axis):
    rows, count, outputs, inputs = (0 if i == axis else 2 for i in range(4))
    arrays = [jnp.ones((rows, inputs)), jnp.ones((count, outputs, inputs))]
    y, gradients = compiled()(arrays, np.zeros(rows, int))
    assert y.shape == (rows, outputs)
    assert not any(a.any() for a in (y, *gradients))


@pytest.mark.parametrize(
    ("x", "weight"),
    [("int8", "int8"), ("float32", "float8_e4m3fn"), ("float64", "float32"), ("complex64", "f")],
)
def test_dtypes_are_those_of_linear(x, weight, rng, x64):
    x, weight = (
        rng.integers(-99, 99, s).astype(jnp.dtype(d)) for s, d in [(5, x), ((2, 3, 5), weight)]
    )
    actual, expected = jaxops.expert_linear(x, weight, 1), jaxops.linear(x, weight[1])
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, "llvm") for name in ("vmap", "vmap_grad", "grad_vmap", "scan_checkpoint")),
        *((name, "xla") for name in ("vmap_last", "hessian")),
    ],
)
def test_transformations(name, implementation, rng):
    ids, op = np.array([[2, 0], [2, 2], [-1, 1]]), jaxops.expert_linear
    ours = functools.partial(op, experts=ids, implementation=implementation)
    arrays = draw(rng, (3, 1, 4), (3, 2, 4))
    check_transformation(name, ours, functools.partial(oracle, experts=ids), *arrays)


@fast_backends
def test_a_layer_that_is_mapped_over_tokens_keeps_no_weight_for_each():
    def loss(weight, x, ids):
        return jnp.square(jax.vmap(jaxops.expert_linear, (0, None, 0))(x, weight, ids)).sum()

    weight, x = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 512, 512), (64, 512)])
    used = temporaries(jax.grad(loss), weight, x, jax.ShapeDtypeStruct((64, 2), "int32"))
    assert used < 4 * weight.size


X, WEIGHT = np.ones((3, 16), "f"), np.ones((2, 4, 16), "f")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxops.expert_linear(X, WEIGHT[0], 0), r"weight must have shape \[E, O, I\]"),
        (lambda: jaxops.expert_linear(X, WEIGHT.mT, 0), "pass inputs_first=True"),
        (lambda: jaxops.expert_linear(X, WEIGHT, [[0, 1]] * 3), r"pass x\[:, None\]"),
        (lambda: jaxops.expert_linear(X, WEIGHT, 0.5), "experts must be integers"),
        (lambda: jaxops.expert_linear(X, WEIGHT, 0, X[0, :4]), r"bias must have shape \[E, O\]"),
        (lambda: jaxops.expert_linear(X, jaxops.quantize(WEIGHT, "int8"), 0), "quantize_weight"),
        (lambda: jaxops.ragged_dot(X, WEIGHT, [1, 2]), r"rhs must have shape \[G, I, O\]"),
        (lambda: jaxops.ragged_dot(X, WEIGHT.mT, [3]), r"group_sizes must have shape \[G\]"),
        (lambda: jaxops.ragged_dot(X, WEIGHT.mT, [-1, 2]), "group_sizes must be between"),
        (lambda: jaxops.ragged_dot(X, WEIGHT.mT, [1, 3]), "group_sizes must sum to at most"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
