import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.enums import OpReqType
from jaxops.ports import mxnet
from tests.golden import assert_matches, golden_cases
from tests.support import assert_close, check_transformation


def check_golden(case, function, inputs, output):
    out, pull = jax.vjp(function, *(case[name] for name in inputs))
    assert out.dtype == case[output].dtype
    assert_matches(out, case[output])
    for name, gradient in zip(inputs, pull(case[f"d_{output}"]), strict=True):
        assert_matches(gradient, case[f"d_{name}"])


@golden_cases("mxnet_div_sqrt_dim")
def test_golden_div_sqrt_dim(case, x64):
    out = jaxops.div_sqrt_dim(case["x"])
    assert out.dtype == case["out"].dtype
    assert_matches(out, case["out"])
    if "d_x" in case:
        check_golden(case, jaxops.div_sqrt_dim, ["x"], "out")
    if "buffer_before" in case:
        req = {"req_null": "kNullOp", "req_write": 1, "req_add": OpReqType.ADD_TO}[case["name"]]
        after = jaxops.div_sqrt_dim(case["d_out"], previous=case["buffer_before"], req=req)
        assert_matches(after, case["buffer_after"])


def test_writing_never_reads_the_buffer():
    out = jaxops.div_sqrt_dim(np.ones(4), previous=np.full(4, np.nan), req="write_inplace")
    assert out.tolist() == [0.5] * 4


def test_a_root_too_large_for_the_integer_type():
    assert jaxops.div_sqrt_dim(np.full(256**2, 255, np.uint8)).max() == 0


@golden_cases("mxnet_selfatt_qk")
def test_golden_selfatt_qk(case):
    op = functools.partial(mxnet.interleaved_matmul_selfatt_qk, heads=case["heads"])
    check_golden(case, op, ["qkv"], "out")


@golden_cases("mxnet_selfatt_valatt")
def test_golden_selfatt_valatt(case):
    op = functools.partial(mxnet.interleaved_matmul_selfatt_valatt, heads=case["heads"])
    check_golden(case, op, ["qkv", "att"], "out")


@golden_cases("mxnet_encdec_qk")
def test_golden_encdec_qk(case):
    op = functools.partial(mxnet.interleaved_matmul_encdec_qk, heads=case["heads"])
    check_golden(case, op, ["q", "kv"], "out")


@golden_cases("mxnet_encdec_valatt")
def test_golden_encdec_valatt(case):
    op = functools.partial(mxnet.interleaved_matmul_encdec_valatt, heads=case["heads"])
    check_golden(case, op, ["kv", "att"], "out")


@golden_cases("mxnet_sldwin")
def test_golden_sliding_window(case):
    options = {name: case[name] for name in ("dilation", "w", "symmetric")}
    score = functools.partial(mxnet.sldwin_atten_score, **options)
    check_golden(case, score, ["query", "key"], "score")
    context = functools.partial(mxnet.sldwin_atten_context, **options)
    check_golden(case, context, ["weights", "value"], "context")
    mask = mxnet.sldwin_atten_mask_like(case["score"], lengths=case["lengths"], **options)
    assert mask.dtype == np.float32
    assert_matches(mask, case["mask"])


def windowed(q, k, v, *, dilation, **window):
    score = mxnet.sldwin_atten_score(q, k, dilation, **window)
    return score, mxnet.sldwin_atten_context(score + 1, v, dilation, **window)


def gathered(q, k, v, *, dilation, w, symmetric):
    steps, slots = q.shape[-3], np.arange(-w, 1 + w * symmetric)
    p = np.arange(steps)[:, None, None] + dilation[:, None] * slots
    inside, heads = ((p >= 0) & (p < steps))[..., None], np.arange(len(dilation))[:, None]
    k, v = (jnp.where(inside, x[..., p % steps, heads, :], 0) for x in (k, v))
    score = (q[..., None, :] * k).sum(-1)
    return score, ((score + 1)[..., None] * v).sum(-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "w", "symmetric"),
    [("vmap_grad", 9, True), ("jvp", 17, False), ("vmap", 2, True), ("hessian", 2, False)],
)
def test_sliding_windows_across_blocks(rng, name, w, symmetric):
    options = {"dilation": np.array([1, 3, 100]), "w": w, "symmetric": symmetric}
    inputs = rng.normal(size=(3, 2, 41, 3, 2)).astype(np.float32) / 2
    functions = (functools.partial(f, **options) for f in (windowed, gathered))
    check_transformation(name, *functions, *inputs)


def test_a_nan_stays_in_the_windows_that_hold_it(rng):
    q, k, v = rng.normal(size=(3, 60, 2, 2)).astype(np.float32)
    k[0, 0, 0], v[30, 1, 1] = np.nan, np.inf
    dilation, window = np.array([1, 2]), {"w": 8, "symmetric": True}
    actual = jax.jit(lambda d: windowed(q, k, v, dilation=d, **window))(dilation)
    assert_close(actual, gathered(q, k, v, dilation=dilation, **window))


@pytest.mark.parametrize("w", [7, 64])
def test_memory_grows_with_length_times_window(w):
    x = jax.ShapeDtypeStruct((1, 8192, 4, 64), jnp.float32)
    f = functools.partial(windowed, dilation=np.array([1, 1, 2, 3]), w=w, symmetric=True)
    gradient = jax.jit(jax.grad(lambda xs: jnp.square(f(*xs)[1]).sum()))
    temporary = gradient.lower((x, x, x)).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 10 * (8192 * 4 * (64 + 2 * w + 1) * 4)


@pytest.mark.parametrize("name", ["vmap", "grad", "jvp"])
def test_transformations_of_the_dense_ops(rng, name):
    def ours(qkv, q, kv):
        own = mxnet.interleaved_matmul_selfatt_qk(qkv, heads=1)
        cross = mxnet.interleaved_matmul_encdec_qk(q, kv, heads=1)
        return (
            mxnet.interleaved_matmul_selfatt_valatt(qkv, own, heads=1),
            mxnet.interleaved_matmul_encdec_valatt(kv, cross, heads=1),
            mxnet.div_sqrt_dim(q, previous=q, req="add_to"),
            mxnet.sldwin_atten_mask_like(q[:, :, :1], [1, 1], 2, w=0, symmetric=True) * q,
        )

    def oracle(qkv, q, kv):
        attend = functools.partial(jnp.einsum, "tbd,sbd,sbe->tbe")
        own, cross = attend(*jnp.split(qkv, 3, -1)), attend(q, *jnp.split(kv, 2, -1))
        return own / 2, cross / 2, 1.5 * q, q * (np.arange(3) < 2)[:, None, None]

    inputs = (rng.normal(size=s).astype(np.float32) for s in [(3, 2, 12), (3, 2, 4), (5, 2, 8)])
    check_transformation(name, ours, oracle, *inputs)


_X, _WINDOW = np.ones((4, 2, 6)), {"w": 1, "symmetric": True}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mxnet.div_sqrt_dim(_X, req="add_to"), "pass it as previous"),
        (lambda: mxnet.div_sqrt_dim(_X, previous=_X[0]), "previous must have x's shape"),
        (lambda: mxnet.div_sqrt_dim(1.0), "must have a last axis"),
        (lambda: mxnet.interleaved_matmul_selfatt_qk(_X, heads=4), "multiple of 12"),
        (lambda: mxnet.interleaved_matmul_encdec_qk(_X, _X, heads=1), r"kv .*\(any, 2, 12\)"),
        (lambda: mxnet.interleaved_matmul_selfatt_valatt(_X, _X, heads=2), r"att .*\(4, 4, 4\)"),
        (lambda: mxnet.sldwin_atten_score(_X, _X, [1, 0], **_WINDOW), "dilation must be at least"),
        (lambda: mxnet.sldwin_atten_score(_X, _X, [1] * 3, **_WINDOW), "dilation must broadcast"),
        (lambda: mxnet.sldwin_atten_context(_X, _X, [1, 1], **_WINDOW), "must have 3 slots"),
        (lambda: mxnet.sldwin_atten_mask_like(_X[..., :3], 1, 5, **_WINDOW), "between 0 and 4"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
