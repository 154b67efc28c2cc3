"""`attention_fn` inside real Flax modules, against the same modules with Flax's own."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxops
from jaxops.flax import attention_fn
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(2, 6, 8)).astype(np.float32)
MASK = linen.make_causal_mask(X[..., 0])  # Floating point, as Flax makes them.
OURS = {"attention_fn": attention_fn}


def nnx_layer(**keywords):
    return nnx.MultiHeadAttention(2, 8, rngs=nnx.Rngs(0), **{"decode": False, **keywords})


@pytest.mark.parametrize(
    "call", [{}, {"mask": MASK}, {"is_causal": True}], ids=["plain", "mask", "causal"]
)
def test_nnx_results_and_gradients(call):
    def results(layer):
        graph, state = nnx.split(layer)
        out, pull = jax.vjp(lambda state, x: nnx.merge(graph, state)(x, **call), state, X)
        d_state, d_x = pull(jnp.cos(out))
        return out, d_x, d_state["query"], d_state["key"]["kernel"], d_state["value"]

    assert_close(results(nnx_layer(**OURS)), results(nnx_layer()))


@pytest.mark.parametrize(
    "precision", [None, "highest", jax.lax.Precision.HIGH, ("high", "highest")]
)
def test_linen(precision):
    theirs = linen.MultiHeadDotProductAttention(2, precision=precision)
    ours, weights = theirs.clone(**OURS), theirs.init(jax.random.key(0), X)
    assert jaxops.explain(ours.apply, weights, X)[0].op == "dot_product_attention"
    assert_close(*(m.apply(weights, X[:, :4], X, mask=MASK[:, :, :4]) for m in (ours, theirs)))


def test_nnx_decoding_equals_the_full_pass():
    layer = nnx_layer(decode=True, **OURS)
    layer.init_cache(X.shape)
    steps = [layer(X[:, t : t + 1]) for t in range(6)]
    assert_close(jnp.concatenate(steps, 1), nnx_layer()(X, mask=MASK))


def test_linen_decoding_equals_the_full_pass():
    layer, steps = linen.MultiHeadDotProductAttention(2, decode=True, **OURS), []
    variables = layer.init(jax.random.key(0), X)
    for t in range(6):
        out, cache = layer.apply(variables, X[:, t : t + 1], mutable="cache")
        variables, steps = variables | cache, [*steps, out]
    full = linen.MultiHeadDotProductAttention(2).apply(variables, X, mask=MASK)
    assert_close(jnp.concatenate(steps, 1), full)


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_is_shared_as_flax_shares_it(broadcast):
    zeros, one_hot = jnp.zeros((2, 40, 3, 1)), jnp.tile(jnp.eye(40)[:, None], (2, 1, 3, 1))
    keywords = {"dropout_rate": 0.5, "dropout_rng": jax.random.key(0)}
    weights = attention_fn(zeros, zeros, one_hot, broadcast_dropout=broadcast, **keywords)
    np.testing.assert_allclose(np.unique(weights), [0, 2 / 40], rtol=1e-6)
    assert (weights == weights[:1, :, :1]).all() == broadcast


def test_dropout_in_modules():
    layer = nnx_layer(dropout_rate=0.5, **OURS)
    assert_close(layer(X, deterministic=True), nnx_layer()(X))
    first, second = (layer(X, deterministic=False, rngs=nnx.Rngs(dropout=i)) for i in (0, 1))
    assert not np.allclose(first, second)

    module = linen.MultiHeadDotProductAttention(2, dropout_rate=0.5, **OURS)
    apply = functools.partial(
        module.apply, module.init(jax.random.key(0), X, deterministic=True), X
    )
    dropped = apply(deterministic=False, rngs={"dropout": jax.random.key(1)})
    assert not np.allclose(dropped, apply(deterministic=True))


def test_sown_weights():
    theirs = linen.MultiHeadDotProductAttention(2)
    weights, call = theirs.init(jax.random.key(0), X), {"mask": MASK, "sow_weights": True}
    modules = theirs.clone(**OURS), theirs
    assert_close(*(m.apply(weights, X, mutable="intermediates", **call) for m in modules))

    layers = nnx_layer(**OURS), nnx_layer()
    assert_close(*(nnx.capture(layer, nnx.Intermediate)(X, **call) for layer in layers))


def test_dtype_and_our_own_options():
    windowed = functools.partial(attention_fn, local_window_size=(6, 0))
    out = nnx_layer(attention_fn=windowed, dtype=jnp.bfloat16)(X)
    assert out.dtype == jnp.bfloat16
    assert_close(out, nnx_layer()(X, mask=MASK))


def test_a_custom_einsum_is_refused():
    with pytest.raises(ValueError, match="qk_attn_weights_einsum"):
        attention_fn(X, X, X, qk_attn_weights_einsum=jnp.einsum)
