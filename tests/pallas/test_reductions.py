"""The reduction kernel, interpreted, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from benchmarks.gpu import reductions as benchmark
from jaxops.numerics.reductions import ABSMAX, SUM, VARIANCE
from pallas_kernels import reductions
from tests.pallas.slice_cases import CASES, interpreted, small_gpu
from tests.support import as_float64, assert_close

NAN, INF = np.nan, np.inf
FORMULAS = {
    "add": np.sum,
    "avg": np.mean,
    "mul": np.prod,
    "mul_no_zeros": lambda x, axis: np.prod(np.where(x == 0, 1, x), axis),
    "min": np.min,
    "max": np.max,
    "amax": lambda x, axis: np.abs(x).max(axis),
    "norm1": lambda x, axis: np.abs(x).sum(axis),
    "norm2": lambda x, axis: np.sqrt(np.square(x).sum(axis)),
}


def pallas(op, /, **options):
    return functools.partial(op, implementation="pallas", **options)


def by_slice(x, axes):
    """Moves the reduced axes to the end and flattens them."""
    x = np.moveaxis(as_float64(x), axes, range(-len(axes), 0))
    return x.reshape(*x.shape[: -len(axes)], -1)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_sum_counts_every_element_once(rng, case):
    # Small integers add up exactly, so that one lost or repeated element shows.
    x = rng.integers(1, 4, case.shape).astype(jnp.dtype(case.dtype))
    total = interpreted(pallas(jaxops.sum, axis=case.axes, dtype=jnp.float32), x)
    np.testing.assert_array_equal(total, as_float64(x).sum(case.axes))


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.smoke
def test_the_first_of_equal_maxima_wins(rng, case):
    x = np.minimum(case.normal(rng).round(), 2) - np.array(5, jnp.dtype(case.dtype))
    found = interpreted(pallas(jaxops.max_with_index, axis=case.axes), x)
    np.testing.assert_array_equal(as_float64(found.values), by_slice(x, case.axes).max(-1))
    np.testing.assert_array_equal(found.indices, by_slice(x, case.axes).argmax(-1))


@pytest.mark.parametrize("op", FORMULAS)
@pytest.mark.smoke
def test_each_combining_step_on_split_slices(rng, op):
    if op.startswith("mul") and jax.__version_info__ < (0, 12):
        with pytest.raises(ValueError, match=r"from jax 0\.12"):
            interpreted(pallas(jaxops.reduce_tensor, op=op), np.ones(8, np.float32))
        return
    x = (rng.choice([-1, 1], (2, 20_004)) * rng.uniform(0.99, 1.01, (2, 20_004))).astype("float32")
    x[1, -1], x[0, 5] = 0, -3
    actual = interpreted(pallas(jaxops.reduce_tensor, op=op, axis=1), x)
    assert_close(actual, FORMULAS[op](as_float64(x), 1))


@pytest.mark.parametrize("length", [5, 20_001])
@pytest.mark.parametrize(
    ("nan_propagation", "values", "indices"),
    [
        ("propagate_nan", [NAN, NAN, -INF, 9], [1, 0, 0]),
        ("not_propagate_nan", [7, -INF, -INF, 9], [2, -1, 0]),
    ],
)
def test_nan_and_infinity(length, nan_propagation, values, indices):
    x = np.full((4, length), -INF, np.float32)
    x[0, :3], x[0, -1], x[1], x[3, -1] = [1, NAN, 7], NAN, NAN, 9
    options = {"indices": "flattened_indices", "nan_propagation": nan_propagation}
    actual = interpreted(pallas(jaxops.reduce_tensor, op="max", axis=1, **options), x)
    np.testing.assert_array_equal(actual[0], values)
    np.testing.assert_array_equal(actual[1], [*indices, length - 1])


@pytest.mark.parametrize("length", [2, 20_001])
def test_norm_neither_overflows_nor_underflows(length):
    x = np.zeros((6, length), np.float32)
    x[:, 0], x[:, -1] = [3e20, 3e-30, 0, INF, NAN, 1.8e38], [4e20, 4e-30, 0, 1, INF, 2.4e38]
    norms = interpreted(pallas(jaxops.vector_norm, axis=1), x)
    np.testing.assert_allclose(norms, [5e20, 5e-30, 0, INF, NAN, 3e38], rtol=1e-6)


def test_half_precision_accumulates_in_float32():
    assert interpreted(pallas(jaxops.vector_norm), np.float16([300, 400])) == 500
    assert interpreted(pallas(jaxops.mean), np.full(5000, 60_000, np.float16)) == 60_000


@pytest.mark.parametrize("mask_shape", [(2, 6, 40), (2, 1, 40), (1, 6, 1), (2, 1, 1)])
@pytest.mark.parametrize("axis", [1, 2])
def test_where_hides_nan(rng, mask_shape, axis):
    where = rng.random(mask_shape) < 0.6
    where[0, 0], where[0, :, 0] = False, False
    x = np.where(where, rng.normal(size=(2, 6, 40)), NAN).astype(np.float32)
    values, indices = interpreted(pallas(jaxops.min_with_index, axis=axis, where=where), x)
    visible = np.where(where, x, INF)
    np.testing.assert_array_equal(values, visible.min(axis))
    np.testing.assert_array_equal(indices, np.where(values == INF, -1, visible.argmin(axis)))


def test_mean_counts_what_takes_part(rng):
    where = rng.random((2, 9001)) < [[0.5], [0]]
    x = np.where(where, rng.normal(3, size=where.shape), INF).astype(np.float32)
    means = interpreted(pallas(jaxops.mean, axis=1, where=where), x)
    assert_close(means, np.array([as_float64(x)[where].mean(), NAN]))


def test_integers_are_exact(rng):
    x = rng.integers(2**24, 2**24 + 9, (5, 100), np.int32)
    x[0] = np.iinfo(np.int32).min
    found = interpreted(pallas(jaxops.max_with_index, axis=1), x)
    assert_close(tuple(found), (x.max(1), x.argmax(1)))
    assert_close(interpreted(pallas(jaxops.sum, axis=1), x), x.sum(1, np.int32))


def test_a_block_streams_a_whole_slice_once_the_gpu_is_full(rng):
    x = rng.normal(size=(8, 20_004)).astype(np.float32)
    with small_gpu():
        indices = jaxops.argmin(x, axis=1, implementation="pallas")
    np.testing.assert_array_equal(indices, x.argmin(1))


def test_vmap_over_the_mask_alone(rng):
    x, where = rng.normal(size=(3, 40)).astype(np.float32), rng.random((5, 40)) < 0.5
    totals = interpreted(jax.vmap(lambda w: pallas(jaxops.sum, axis=1)(x, where=w)), where)
    assert_close(totals, (as_float64(x) * where[:, None]).sum(2))


def test_vmap_over_no_examples():
    assert interpreted(jax.vmap(pallas(jaxops.sum)), np.ones((0, 8), np.float32)).shape == (0,)


def test_64_bit_indices(rng, x64):
    x = rng.normal(size=(5, 20_001)).astype(np.float32)
    indices = interpreted(pallas(jaxops.argmax, axis=1), x)
    assert indices.dtype == np.int64
    np.testing.assert_array_equal(indices, x.argmax(1))


@pytest.mark.parametrize(
    ("shape", "options", "reason"),
    [
        ((8, 64), {"reduction": VARIANCE}, "no kernel for 'variance'"),
        ((8, 64), {"x": "float64"}, "x is float64"),
        ((8, 64), {"x": "int32", "reduction": ABSMAX}, "x is int32"),
        ((8, 64), {"x": "int32", "dtype": "int64"}, "the result is int64"),
        ((0, 64), {}, "nothing to reduce"),
        ((8, 64), {"axes": ()}, "nothing to reduce"),
        ((8, 2, 64), {"axes": (0, 2)}, "not adjacent"),
        ((2**16, 2**15), {"axes": (0,)}, "has over"),
        ((2**31, 8), {}, "has over"),
        ((2**20, 3), {}, "runs of 12 bytes"),
        ((2**20, 3), {"axes": (0,)}, "runs of 12 bytes"),
        ((2**20, 1), {}, "one element"),
        ((8, 512, 512), {"axes": (1, 2), "where": (8, 1, 512)}, "expanded"),
    ],
)
def test_refusals(shape, options, reason):
    options = {"reduction": SUM, "axes": (1,), "dtype": "float32", "x": "float32"} | options
    x = jax.ShapeDtypeStruct(shape, options.pop("x"))
    where = jax.ShapeDtypeStruct(options.pop("where"), bool) if "where" in options else None
    gpu = {"capability": (9, 0), "interpret": True}
    call = reductions.Call(x, propagate_nan=True, where=where, **gpu, **options)
    assert reason in reductions.unsupported_reason(call)


def test_the_benchmark_runs(capsys):
    with jaxops.interpret_kernels():
        benchmark.run(tiny=True)
    printed = capsys.readouterr().out
    assert all(f"| {case.op} " in printed for case in benchmark.CASES)
    assert "| layer_norm backward " in printed


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the kernel refuses products")
@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_whose_partial_ones_are_in_range_only_in_order(axis):
    x = np.moveaxis(np.resize(np.float32([2, 0.5]), (8, 4096)), 1, axis)
    np.testing.assert_array_equal(interpreted(pallas(jaxops.prod, axis=axis), x), 1)
