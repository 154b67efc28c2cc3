"""Exported programs serialize, and give what the function gives."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support import assert_close


def attention(x):
    x = jaxops.rope(x, np.arange(x.shape[1]))
    return jaxops.dot_product_attention(x, x, x, is_causal=True, key_value_seq_lengths=33)


def reductions(x):
    y = jaxops.softmax(jaxops.layer_norm(jaxops.rms_norm(x)))
    ops = (jaxops.argmax, jaxops.max, jaxops.mean, jaxops.std, jaxops.vector_norm, jaxops.logsumexp)
    return y, *(op(x, axis=(1, 3)) for op in ops)


@pytest.mark.parametrize("batch", ["3", "b"])
@pytest.mark.parametrize("function", [attention, reductions])
def test_round_trip(function, batch, rng):
    x = rng.normal(size=(3, 40, 2, 32)).astype(np.float32)
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape(f"{batch}, 40, 2, 32"), x.dtype)
    exported = jax.export.export(jax.jit(function), platforms=["cpu", "cuda"])(shape)
    restored = jax.export.deserialize(exported.serialize())
    assert_close(restored.call(x), jax.jit(function)(x))
