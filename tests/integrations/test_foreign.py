"""Every public op takes PyTorch tensors and array-api-strict arrays, and returns the same kind."""

import functools
import inspect
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ports import kaldi, mxnet, paddle
from tests.calls import CALLS, draw_call
from tests.support import assert_close


@pytest.fixture(params=["array_api_strict", pytest.param("torch", marks=pytest.mark.torch)])
def xp(request):
    return pytest.importorskip(request.param)


def to_numpy(x):
    return np.from_dlpack(x)


def test_the_table_has_every_op():
    ops = {
        name
        for module in (jaxops, kaldi, mxnet, paddle)
        for name in module.__all__
        if inspect.isfunction(op := getattr(module, name))
        and op.__code__.co_filename.endswith("foreign.py")
    }
    # It runs inside `shard_map`, where its operands are tracers.
    assert ops - {"ring_attention"} == set(CALLS)
    assert {jaxops.get_kernel(name).__name__ for name in jaxops.list_kernels()} <= ops


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, "float64") for name in CALLS]
    + [(name, "float32") for name in ("dot_product_attention", "gru", "reduce_tensor", "vscal")],
)
def test_every_op_returns_the_callers_type_and_width(rng, xp, name, dtype):
    op, args, kwargs = draw_call(name, rng, dtype)
    foreign = jax.tree.map(
        lambda x: xp.asarray(x) if isinstance(x, np.ndarray) else x, (args, kwargs)
    )
    actual = op(*foreign[0], **foreign[1])
    with jax.enable_x64(True):
        expected = op(*args, **kwargs)
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(ours) is type(xp.zeros(1))
        if theirs.dtype == jnp.bfloat16:  # Only a weight's scale, and not every library has it.
            ours, theirs = xp.asarray(ours, dtype=xp.float32), theirs.astype("float32")
        # A quantization's scale has one dtype for every input.
        assert (
            theirs.dtype == ("float32" if name.startswith("quantize") else dtype)
            or theirs.dtype.kind in "ib"
        )
        np.testing.assert_array_equal(to_numpy(ours), theirs, strict=True)


def test_64_bits_survive(xp):
    assert int(jaxops.max(xp.asarray([1, 2**40 + 5]))) == 2**40 + 5
    assert float(jaxops.mean(xp.asarray([2**40 + 5]))) == 2**40 + 5
    assert float(jaxops.sum(xp.asarray([1, 2.0**-40], dtype=xp.float64))) == 1 + 2.0**-40
    assert int(jaxops.sum(xp.asarray([2**30] * 4, dtype=xp.int32))) == 2**32
    assert jnp.zeros(1).dtype == jnp.float32


def test_nothing_else_widens_a_result(xp):
    x = xp.ones(2, dtype=xp.float32)
    for other in (np.ones(2), [1.0, 2.0]):
        assert paddle.vadd(x, other).dtype == xp.float32
    assert kaldi.plus_eq(x, np.ones(2)).dtype == xp.float32
    assert jaxops.mean(xp.ones(2, dtype=xp.int32)).dtype == xp.float32
    assert jaxops.rope(xp.ones((1, 1, 2), dtype=xp.float32), xp.asarray([3])).dtype == xp.float32


def test_dropout_is_that_of_jax_arrays(rng, xp):
    x = rng.standard_normal((8, 1, 4), np.float32)
    attend = functools.partial(
        jaxops.dot_product_attention, dropout_rate=0.5, dropout_key=jax.random.key(1)
    )
    assert_close(to_numpy(attend(*[xp.asarray(x)] * 3)), attend(x, x, x))


def test_strided_and_empty_views(xp):
    x = xp.reshape(xp.arange(24), (4, 6))
    views = [x.T, x[::2, 1::3], x[1:, :], xp.broadcast_to(x[:1, :], (4, 6)), x[:0, :], x[1, 2]]
    for view in [*views, xp.flip(x, axis=1) if xp.__name__ != "torch" else x.flip(1)]:
        assert int(jaxops.sum(view)) == int(xp.sum(view))
        np.testing.assert_array_equal(to_numpy(jaxops.max(view, axis=())), to_numpy(view))


def test_a_result_is_the_callers_to_change(xp):
    x = xp.ones(64, dtype=xp.float32)
    y = paddle.videntity(x)
    y[0], x[1] = 5, 7
    assert (float(x[0]), float(y[1])) == (1, 1)


def test_types_and_scalars_of_the_library_serve_as_options(xp):
    x = xp.ones((2, 3), dtype=xp.float32)
    assert jaxops.sum(x, dtype=xp.float64).dtype == xp.float64
    assert jaxops.sum(x, axis=xp.asarray(1), where=x > 0).shape == (2,)
    assert float(jaxops.var(x, correction=xp.asarray(1))) == 0
    assert float(jaxops.vector_norm(x, ord=xp.asarray(1.0))) == 6
    result = jaxops.reduce_tensor(x, "max", indices=1, index_dtype=xp.uint8, alpha=xp.asarray(2.0))
    assert (float(result.values), result.values.dtype) == (2, xp.float32)
    assert result.indices.dtype == xp.uint8


def test_a_foreign_constant_under_a_transformation(xp):
    scale = xp.asarray([1.0, 2.0], dtype=xp.float32)
    gradient = jax.jit(jax.grad(lambda x, scale=scale: jaxops.rms_norm(x, scale)[1]))
    assert_close(gradient(jnp.ones(2)), np.array([-1.0, 1.0]))


@pytest.mark.torch
def test_what_only_pytorch_has():
    torch = pytest.importorskip("torch")
    assert jaxops.softmax(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16
    for dtype in (torch.int8, torch.float8_e4m3fn):
        weight = jaxops.quantize(torch.tensor([[2.0, 0.0]]), dtype)
        assert (weight.values.dtype, weight.scale.dtype) == (dtype, torch.float32)
        torch.testing.assert_close(jaxops.linear(torch.ones(2), weight), torch.tensor([2.0]))
    assert jaxops.sum(torch.tensor([1j]).conj()) == -1j
    with pytest.raises(ValueError, match=r"requires grad.*detach"):
        jaxops.layer_norm(torch.ones(2), torch.nn.Parameter(torch.ones(2)))
    with pytest.raises(TypeError, match="array_api_strict and torch"):
        jaxops.layer_norm(torch.ones(2), pytest.importorskip("array_api_strict").ones(2))


def test_neither_library_is_imported():
    code = "import sys, jaxops; assert not {'torch', 'array_api_strict'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_object_with_nothing_but_dlpack_gives_a_jax_array():
    class Bare:
        def __dlpack__(self, **keywords):
            return np.arange(3.0).__dlpack__(**keywords)

        def __dlpack_device__(self):
            return 1, 0

    total = jaxops.sum(Bare(), dtype=jnp.float32)
    assert isinstance(total, jax.Array)
    assert (total.dtype, total) == (jnp.float32, 3)
    assert_close(jaxops.rms_norm(jnp.ones(3), Bare(), epsilon=0), np.arange(3.0))


@pytest.mark.torch
def test_ordinary_pytorch_use():
    torch = pytest.importorskip("torch")
    module, x = torch.nn.LayerNorm(3), torch.randn(2, 4, 3)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            torch.testing.assert_close(jaxops.layer_norm(x, module.weight, module.bias), module(x))
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, [4, 2], batch_first=True)
    with pytest.raises(TypeError, match=r"PackedSequence.*pad_packed_sequence"):
        jaxops.lstm(packed, jaxops.LSTMWeights.init(jax.random.key(0), 3, 2))
    with pytest.raises(TypeError, match="pass a dense one"):
        jaxops.sum(x.to_sparse())
