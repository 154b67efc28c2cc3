"""The attention kernels, interpreted, against the float64 oracle."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels import gpus
from pallas_kernels.attention import splits
from tests.ops.attention.cases import check_case, make_case
from tests.pallas.attention_cases import CASES, DECODING, F16
from tests.pallas.compiling import GPUS
from tests.support import assert_close, check_transformation

pallas = functools.partial(jaxops.dot_product_attention, implementation="pallas")


def as_on(gpu):
    return jaxops.interpret_kernels("{}.{}".format(*GPUS[gpu]))


def toy(queries, values=(10, 20, 60)):
    """One head of size 1, and equal logits."""
    ones = functools.partial(np.ones, dtype=F16)
    return ones((queries, 1, 1)), ones((len(values), 1, 1)), np.array(values, F16)[:, None, None]


@pytest.mark.parametrize(("gpu", "case"), CASES)
@pytest.mark.smoke
def test_results_and_gradients(gpu, case):
    with as_on(gpu):
        check_case(case(), "pallas", without_gradient=["bias"])


@pytest.mark.parametrize(("gpu", "case"), DECODING)
@pytest.mark.smoke
def test_decoding(gpu, case):
    case = case()
    query, key, value, *rest = case.arrays.values()
    _, unseen = case.padding()
    key, value = (np.where(unseen, np.array(np.nan, x.dtype), x) for x in (key, value))
    with as_on(gpu):
        actual = jax.jit(case.ours("pallas"))(query, key, value, *rest)
    with jax.enable_x64(True):
        assert_close(actual, case.oracle(*case.arrays.values()), query.dtype)


@pytest.mark.parametrize(
    ("gpu", "queries", "options"),
    [
        pytest.param("H100", 70, {"key_value_seq_lengths": 190}, marks=pytest.mark.every_jax),
        ("A100", 140, {"is_causal": True, "query_offset": 60}),
        ("A100", 3, {}),
    ],
)
@pytest.mark.smoke
def test_dropout_has_the_mask_of_the_reference(gpu, queries, options):
    case = make_case((), queries, 200, 2, 1, 16, F16, return_residual=True, **options)
    case.options |= {"dropout_rate": 0.4, "dropout_key": jax.random.key(1)}

    def run(implementation, dtype):
        arrays = [x.astype(dtype) for x in case.arrays.values()]
        results, pull = jax.vjp(case.ours(implementation), *arrays)
        return results, pull(jax.tree.map(jnp.cos, results))

    with as_on(gpu):
        actual = jax.jit(lambda: run("pallas", F16))()
    with jax.enable_x64(True):
        assert_close(actual, jax.jit(lambda: run("reference", np.float64))(), F16)


def test_a_block_sums_over_its_group_on_a_busy_gpu():
    small = gpus.limits((9, 0))._replace(multiprocessors=1)
    with mock.patch.dict(gpus._LIMITS, {(9, 1): small}), jaxops.interpret_kernels("9.1"):
        check_case(make_case((), 70, 70, 6, 2, 64, F16, is_causal=True), "pallas")


@pytest.mark.parametrize("name", ["vmap_last", "vmap_grad", "grad_vmap", "hessian"])
def test_transformations(name):
    case = make_case((), 33, 33, 1, 1, 8, F16, is_causal=True)
    with as_on("H100"):
        check_transformation(name, case.ours("pallas"), case.oracle, *case.arrays.values())


@pytest.mark.parametrize(("gpu", "bias"), [("H100", -1e9), ("A100", np.finfo(np.float32).min)])
def test_a_finite_bias_on_a_whole_row_hides_nothing(gpu, bias):
    query, key, value = make_case((), 40, 70, 1, 1, 8, F16).arrays.values()
    bias = np.where(np.arange(40) < 30, 0, bias).astype(np.float32)[:, None]

    def total(value):
        return pallas(0 * query, key, value, bias).astype(np.float32).sum()

    with as_on(gpu):
        assert_close(jax.jit(jax.grad(total))(value), np.full(value.shape, 40 / 70))


def test_jvp():
    case = make_case((), 33, 33, 1, 1, 8, F16, is_causal=True, return_residual=True)
    arrays = list(case.arrays.values())
    with as_on("H100"):
        actual = jax.jit(lambda xs: jax.jvp(case.ours("pallas"), xs, xs[::-1]))(arrays)
    with jax.enable_x64(True):
        wide = [x.astype(np.float64) for x in arrays]
        assert_close(actual, jax.jit(lambda xs: jax.jvp(case.oracle, xs, xs[::-1]))(wide), F16)


def test_64_bit_mode(x64):
    case = make_case((), 40, 40, 1, 1, 8, F16, bias=(1, 1, 40), sinks=True, is_causal=True)
    case.arrays["bias"] = case.arrays["bias"].astype(np.float64)
    with as_on("A100"):
        check_case(case, "pallas", without_gradient=["bias"])


@pytest.mark.parametrize("queries", [1, 40], ids=["decode", "forward"])
def test_hard_rows(queries):
    lowest, nan, inf = np.finfo(np.float32).min, np.nan, np.inf
    # (bias, last key, last value) -> output
    rows = {
        ((-inf, -inf, -inf), 1, 60): 0,
        ((lowest, lowest, lowest), 1, 60): 30,
        ((0, 0, -inf), nan, inf): 15,
        ((0, 0, 0), 300, 60): 60,  # A logit of 9e4, beyond float16.
        ((0, 0, 0), nan, 60): nan,
        ((0, 0, 0), 1, nan): nan,
        ((0, nan, 0), 1, 60): nan,
    }
    query, key, value = (np.stack([x] * len(rows)) for x in toy(queries))
    bias, key[:, -1, 0, 0], value[:, -1, 0, 0] = zip(*rows, strict=True)
    with as_on("H100"):
        out = pallas(300 * query, key, value, np.float32(bias)[:, None, None])
    np.testing.assert_array_equal(out[:, :, 0, 0].T, [list(rows.values())] * queries)


@pytest.mark.parametrize(("queries", "bias"), [(1, None), (40, np.zeros(3, np.float32))])
def test_an_infinite_sink_takes_all_the_weight(queries, bias):
    def attend(*arrays):
        return pallas(*arrays[:3], bias, sinks=arrays[3], return_residual=True)

    def both_passes(*arrays):
        results, pull = jax.vjp(attend, *arrays)
        return results, pull(jax.tree.map(jnp.ones_like, results))

    with as_on("A100"):
        (out, residual), (*rest, d_sink) = jax.jit(both_passes)(*toy(queries), np.float32([np.inf]))
    for zeros in (out, *rest):
        np.testing.assert_array_equal(zeros, 0)
    np.testing.assert_array_equal(residual, np.inf)
    np.testing.assert_array_equal(d_sink, queries)  # Each residual is the sink.


def test_many_splits_join_as_few_do(rng):
    totals, peaks, masses = (rng.uniform(1, 9, (50, 3, n)).astype("f") for n in (4, 1, 1))
    for x, empty in ((totals, 0), (peaks, -np.inf), (masses, 0)):
        x[::7] = x[:, 0] = empty
    out, residual = jax.jit(splits.join)(totals, peaks[..., 0], masses[..., 0], np.float32(2))
    total, mass = ((x * np.exp(peaks, dtype=float)).sum(0) for x in (totals, masses))
    assert_close((out, residual), (total / (mass + np.exp(2)), np.log(mass + np.exp(2))[:, 0]))


def test_the_largest_logits_stay_finite():
    query, key, value = toy(40)
    key[1] = 6e4
    with as_on("H100"):
        np.testing.assert_array_equal(pallas(6e4 * query, key, value, scale=0.7), 20)


def test_the_residual_alone_has_a_gradient():
    def total(query, key, value):
        return pallas(query, key, value, return_residual=True)[1].sum()

    with as_on("H100"):
        d_key, d_value = jax.jit(jax.grad(total, (1, 2)))(*toy(3))
    assert_close(d_key, np.ones((3, 1, 1)))
    np.testing.assert_array_equal(d_value, 0)


def test_vmap_over_nothing():
    query, key, value = toy(3)
    gradient = jax.grad(lambda query, key: pallas(query, key, value).sum(), (0, 1))
    with as_on("H100"):
        gradients = jax.vmap(gradient, (0, None))(query[None][:0], key)
    assert [x.shape for x in gradients] == [(0, 3, 1, 1)] * 2


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("query is float32", lambda q, k, v: pallas(q.astype(np.float32), k, v)),
        ("one type", lambda q, k, v: pallas(q, k, v.astype(jnp.bfloat16))),
        ("up to 256, not 257", lambda q, k, v: pallas(q, k, v.repeat(257, -1))),
        ("gradient of the scale", lambda *xs: jax.grad(lambda s: pallas(*xs, scale=s).sum())(1.0)),
        ("gradient of a bias", lambda *xs: jax.grad(lambda b: pallas(*xs, b).sum())(jnp.ones(3))),
    ],
)
def test_refusals(reason, change):
    with as_on("H100"), pytest.raises(ValueError, match=reason):
        jax.eval_shape(change, *toy(3))


@pytest.mark.usefixtures("no_cpu_kernels")
def test_xla_takes_over_a_backward_pass_that_is_refused():
    with as_on("H100"), jaxops.use_implementation("pallas"):
        check_case(make_case((), 40, 50, 2, 1, 8, F16, bias=(2, 40, 50), sinks=True), None)


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_the_backward_pass_reads_no_rounded_output(gpu):
    # The output, 257, lies between two bfloat16 numbers. All keys are equal, so dq is 0.
    query, key = jnp.zeros((40, 1, 1), jnp.bfloat16), jnp.full((128, 1, 1), 8, jnp.bfloat16)
    value = jnp.resize(jnp.array([256, 258], jnp.bfloat16), key.shape)
    with as_on(gpu):
        d_query = jax.jit(jax.grad(lambda q: pallas(q, key, value).sum()))(query)
    np.testing.assert_array_equal(d_query, 0)
