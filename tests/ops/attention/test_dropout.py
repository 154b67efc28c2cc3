"""Dropout: one mask for one key, with the right statistics and the right gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention.canonical import _ATTENTION
from tests.backends import on_each
from tests.ops.attention import oracle
from tests.ops.attention.cases import make_case
from tests.support import check_transformation

RATE, BATCH, HEADS, LENGTH = 0.3, 2, 4, 150


def read_mask(key, implementation=None):
    """Returns `[B, N, T, S]`, rescaled. With equal logits, one-hot values show each weight."""
    zeros = jnp.zeros((BATCH, HEADS, LENGTH, 1))
    options = {"dropout_rate": RATE, "dropout_key": key, "implementation": implementation}
    out = jaxops.dot_product_attention(
        zeros, zeros[:1, :1], jnp.eye(LENGTH)[None], heads_first=True, **options
    )
    return np.where(np.asarray(out) != 0, 1 / (1 - RATE), 0)


@on_each(_ATTENTION, reference=False)
def test_one_key_gives_one_mask(implementation):
    mask = read_mask(jax.random.key(0), "reference")
    np.testing.assert_array_equal(read_mask(jax.random.key(0), implementation), mask)
    np.testing.assert_array_equal(read_mask(jax.random.PRNGKey(0)), mask)
    assert (read_mask(jax.random.key(1)) != mask).mean() > RATE


def test_entries_are_independent():
    kept = read_mask(jax.random.key(0)) != 0
    error = 4 / np.sqrt(kept.size / 2)  # Four standard errors, or more.
    assert abs(kept.mean() - (1 - RATE)) < error
    others = [np.roll(kept, 1, axis) for axis in range(4)]
    for other in [*others, np.roll(kept, (1, 1), (2, 3)), np.roll(kept.swapaxes(2, 3), 1, 2)]:
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < error


@pytest.mark.parametrize(
    ("transformation", "implementation"),
    [("jit", "xla"), ("grad", "xla"), ("jvp", "xla"), ("grad", "llvm"), ("grad", "reference")],
)
def test_against_the_oracle(transformation, implementation):
    key = jax.random.key(3)
    case = make_case((BATCH,), LENGTH, LENGTH, HEADS, 2, 4, np.float32, is_causal=True)
    expected = functools.partial(oracle.attention, keep=read_mask(key), **case.options)
    case.options |= {"dropout_rate": RATE, "dropout_key": key}
    check_transformation(transformation, case.ours(implementation), expected, *case.arrays.values())


@on_each(_ATTENTION, reference=False)
@pytest.mark.parametrize("queries", [1, 40])
def test_long_rows(queries, implementation):
    case = make_case((), queries, 1100, 2, 1, 4, np.float32)
    case.options |= {"dropout_rate": RATE, "dropout_key": jax.random.key(4)}
    functions = case.ours(implementation), case.ours("reference")
    check_transformation("jit" if queries == 1 else "grad", *functions, *case.arrays.values())


def test_vmap_over_keys():
    x, keys = jnp.arange(24.0).reshape(6, 2, 2) / 24, jax.random.split(jax.random.key(0), 2)
    call = functools.partial(jaxops.dot_product_attention, x, x, x, dropout_rate=RATE)
    mapped = jax.vmap(lambda key: call(dropout_key=key))(keys)
    np.testing.assert_allclose(mapped, np.stack([call(dropout_key=key) for key in keys]), atol=1e-6)
