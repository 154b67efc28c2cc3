"""The kernels for order, scans, segments and sampling, at sizes that cross their blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core.cpu import override_cpu
from tests.llvm.kernels import BARE, PLANS
from tests.ops.order.test_order import assert_same, draw, in_order
from tests.ops.test_sampling import check_rows, draw_rows
from tests.support import assert_close

pytestmark = pytest.mark.backends("llvm")


@pytest.fixture(
    params=[{"checked": False}, PLANS["avx512"], pytest.param(BARE, marks=pytest.mark.slow)],
    ids=["unchecked", "avx512", "bare"],
    autouse=True,
)
def _plan(request):
    with override_cpu(**request.param):
        yield


@pytest.mark.parametrize(
    ("size", "dtype"), [(1, "int16"), (64, "float32"), (129, "uint8"), (16_390, "float32")]
)
def test_sorting(size, dtype, rng):
    x = draw(rng, (3, size), jnp.dtype(dtype))
    x[0] = rng.permutation(size)
    at = in_order(x, 1, False)
    values, positions = jax.jit(jax.vmap(lambda x: (jaxops.sort(x), jaxops.argsort(x))))(x)
    np.testing.assert_array_equal(positions, at)
    assert_same(values, np.take_along_axis(x, at, 1))


@pytest.mark.parametrize("k", [5, 17])
def test_top_k_of_rows_that_rise_fall_or_stay(k, rng):
    rising, limits = np.arange(1001), np.iinfo(np.int32)
    rows = rising, -rising, rising // 100, *(np.full(1001, x) for x in (limits.min, limits.max))
    x, where = np.int32(rows), rng.random(1001) < rising / 1000
    at = jaxops.top_k(x, k, where=where).indices
    np.testing.assert_array_equal(at, in_order(x, 1, True, where)[:, :k])


@pytest.mark.parametrize("shape", [(11, 37, 1), (2, 9, 1100), (1, 50, 1)])
def test_running_totals_and_their_gradient(shape, rng):
    x = rng.normal(size=shape).astype("f")
    totals, pull = jax.vjp(lambda x: jaxops.cumulative_sum(x, axis=1), x)
    np.testing.assert_array_equal(totals, x.cumsum(1, float).astype("f"))
    np.testing.assert_array_equal(pull(x)[0], x[:, ::-1].cumsum(1, float)[:, ::-1].astype("f"))


@pytest.mark.parametrize(
    ("op", "indices", "dtype"),
    [("avg", 0, "float16"), ("amax", 1, "float32"), ("min", 1, "bfloat16")],
)
def test_segments(op, indices, dtype, rng):
    x, ids = rng.normal(size=(300, 3, 25)).round(1), rng.integers(-1, 40, 300, np.int32)
    x[rng.random(x.shape) < 0.02], ids[:2] = np.nan, [-(2**31), 2**31 - 1]

    def program(x, ids, name=None):
        options = {"num_segments": 45, "indices": indices, "implementation": name}
        return jaxops.segment_reduce(x.astype(dtype), ids, op, **options)

    assert_close(jax.jit(program)(x, ids), program(x, ids, "reference"))


def test_cutoffs_of_widely_spread_logits(rng):
    logits, options = draw_rows(rng, 4133)
    logits[::4, 5::3], logits[2::4] = -1e30, -np.exp(rng.uniform(-60, 60, (12, 4133)))
    check_rows(logits, options)
