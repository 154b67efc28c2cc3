"""The softmax kernels, interpreted, against NumPy in float64."""

import functools

import jax
import numpy as np
import pytest

import jaxops
from tests.pallas.slice_cases import CASES, interpreted, value_and_pullback
from tests.support import as_float64, assert_close, assert_each_close

NAN, INF = np.nan, np.inf
KINDS = ["softmax", "log_softmax", "logsumexp"]


def formula(kind, x, dy, axes):
    """Returns the result and the gradient. Every slice needs a finite element."""
    x, dy = as_float64(x), as_float64(dy)
    log_sum = np.logaddexp.reduce(x, axes, keepdims=True)
    p = np.exp(x - log_sum)
    if kind == "softmax":
        return p, (p * (dy - (p * dy).sum(axes, keepdims=True)),)
    if kind == "log_softmax":
        return x - log_sum, (dy - p * dy.sum(axes, keepdims=True),)
    return log_sum.squeeze(axes), (p * np.expand_dims(dy, axes),)


def both_passes(kind, x, dy, **options):
    op = functools.partial(getattr(jaxops, kind), implementation="pallas", **options)
    return interpreted(functools.partial(value_and_pullback, op), dy, x)


def cotangent(rng, kind, x, axes):
    if kind == "logsumexp":
        return np.array(rng.normal(size=x.max(axes).shape), np.float32)
    return rng.normal(size=x.shape).astype(x.dtype)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *(("softmax", name) for name in CASES),
        *((kind, name) for kind in KINDS[1:] for name in ("columns", "staged_rows", "split_row")),
    ],
)
@pytest.mark.smoke
def test_both_passes(rng, kind, name):
    case = CASES[name]
    x = case.normal(rng)
    dy = cotangent(rng, kind, x, case.axes)
    actual, expected = both_passes(kind, x, dy, axis=case.axes), formula(kind, x, dy, case.axes)
    assert_close(actual, expected)
    if kind == "softmax":
        assert_each_close(actual[0], expected[0])


@pytest.mark.parametrize(("kind", "length"), [*((kind, 45) for kind in KINDS), ("softmax", 9001)])
def test_padding_has_no_effect(rng, kind, length):
    where = rng.random((3, length)) < [[0.5], [0.5], [0]]
    x = np.where(where, rng.normal(size=where.shape), NAN).astype(np.float32)
    dy = cotangent(rng, kind, x, (1,))
    if kind != "logsumexp":
        dy[~where] = NAN
    y, (dx,) = both_passes(kind, x, dy, axis=1, where=where)

    visible = np.where(where, x, -INF)[:2]
    assert_close((y[:2], (dx[:2],)), formula(kind, visible, np.nan_to_num(dy[:2]), (1,)))
    np.testing.assert_array_equal(y[2], 0 if kind == "softmax" else -INF)
    np.testing.assert_array_equal(dx[~where], 0)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("softmax", [[0, 0], [NAN, NAN], [NAN, NAN], [0, 1], [0.5, 0.5]]),
        ("log_softmax", [[-INF] * 2, [NAN] * 2, [NAN] * 2, [-INF, 0], [np.log(0.5)] * 2]),
        ("logsumexp", [-INF, NAN, INF, 3e38, -3e38]),
    ],
)
def test_extreme_logits(rng, kind, expected):
    x = np.float32([[-INF, -INF], [1, NAN], [1, INF], [-INF, 3e38], [-3e38, -3e38]])
    y, (dx,) = both_passes(kind, x, cotangent(rng, kind, x, (1,)), axis=1)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    np.testing.assert_array_equal(dx[0], 0)
    assert np.isnan(dx[1]).all()
    assert np.isfinite(dx[3:]).all()


def test_shares_of_a_split_slice_may_be_empty_or_infinite():
    x = np.full((3, 20_000), -INF, np.float32)
    x[1, -2:], x[2, 0], x[2, -1] = 1000, INF, 1
    y = interpreted(functools.partial(jaxops.logsumexp, axis=1, implementation="pallas"), x)
    np.testing.assert_allclose(y, [-INF, 1000 + np.log(2), INF], rtol=1e-6)


def test_float16_softmax_of_many_zeros_sums_to_one():
    softmax = functools.partial(jaxops.softmax, implementation="pallas")
    y = interpreted(softmax, np.zeros(70_000, np.float16))
    np.testing.assert_array_equal(y, np.float16(1 / 70_000))


def test_attention_mask_under_vmap(rng, x64):
    x = rng.normal(size=(2, 3, 5, 24)).astype(np.float32)
    where = np.tri(5, 24, 10, dtype=bool)
    y = interpreted(jax.vmap(lambda x: jaxops.softmax(x, where=where, implementation="pallas")), x)
    assert y.dtype == np.float32
    assert_close(y, formula("softmax", np.where(where, x, -INF), x, (3,))[0])
