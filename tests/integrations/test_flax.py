"""`attention_fn` inside real Flax modules, against the same modules with Flax's own."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx, serialization

import jaxops
from jaxops.flax import attention_fn, make_attention_fn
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


def by_nnx(fn, **call):
    layer = nnx_layer(decode=True, attention_fn=fn)
    layer.init_cache(X.shape)
    return jnp.concatenate([layer(X[:, t : t + 1], **call) for t in range(6)], 1)


def by_linen(fn, weights):
    layer, steps = linen.MultiHeadDotProductAttention(2, decode=True, attention_fn=fn), []
    variables = layer.clone(attention_fn=attention_fn).init(jax.random.key(0), X) | weights
    for t in range(6):
        out, cache = layer.apply(variables, X[:, t : t + 1], mutable="cache")
        variables, steps = variables | cache, [*steps, out]
    return jnp.concatenate(steps, 1)


def test_bound_options_join_those_of_flax(rng):
    own, passed = (rng.random((2, 2, 1, 6, 6)) < 0.7) | np.eye(6, dtype=bool)
    biases = rng.normal(size=(2, 2, 6, 6)).astype(np.float32)
    bound = make_attention_fn(is_causal=True, mask=own, bias=biases[0])
    theirs = functools.partial(nnx.dot_product_attention, bias=biases.sum(0)[None])
    actual = nnx_layer(attention_fn=functools.partial(bound, bias=biases[1]))(X, mask=passed)
    assert_close(actual, nnx_layer(attention_fn=theirs)(X, mask=own * passed * MASK))
    assert_close(
        nnx_layer(attention_fn=make_attention_fn())(X, is_causal=True), nnx_layer()(X, mask=MASK)
    )


@pytest.mark.parametrize(
    "options",
    [{"is_causal": True}, {"local_window_size": (2, 0), "query_offset": "from_mask"}],
    ids=["causal", "window"],
)
def test_decoding_with_bound_options_equals_the_full_pass(options):
    mask = np.triu(MASK, -2) if "local_window_size" in options else MASK
    bound, theirs = make_attention_fn(**options), linen.MultiHeadDotProductAttention(2)
    assert_close([by_nnx(bound), nnx_layer(attention_fn=bound)(X)], [nnx_layer()(X, mask=mask)] * 2)
    weights = theirs.init(jax.random.key(0), X)
    for fn in (bound, functools.partial(attention_fn, **options)):
        assert_close(by_linen(fn, weights), theirs.apply(weights, X, mask=mask))


@pytest.mark.parametrize(
    "bind", [make_attention_fn, functools.partial(functools.partial, attention_fn)]
)
def test_a_window_with_no_position_is_refused_when_decoding(bind):
    with pytest.raises(ValueError, match="query_offset='from_mask'"):
        by_nnx(bind(local_window_size=(2, 0)))


@pytest.mark.parametrize("name", ["dropout_rate", "heads_first", "return_residual", "causal"])
def test_what_cannot_be_bound(name):
    with pytest.raises(TypeError, match=f"cannot bind '{name}'"):
        make_attention_fn(**{name: True})


@pytest.mark.parametrize(
    ("precision", "shown"),
    [
        ("float32", "HIGHEST"),
        ("fastest", "DEFAULT"),
        (["bfloat16", "tensorfloat32"], "HIGH"),
        ((None, jax.lax.Precision.HIGHEST), "HIGHEST"),
        ("F32_F32_F32", "lhs_precision_type = f32"),
        (jax.lax.DotAlgorithmPreset.DEFAULT, "DEFAULT"),
        (jax.lax.DotAlgorithmPreset.BF16_BF16_F32, "lhs_precision_type = bf16"),
        (
            jax.lax.DotAlgorithm(jnp.bfloat16, jnp.bfloat16, jnp.float32),
            "lhs_precision_type = bf16",
        ),
    ],
)
def test_every_kind_of_precision(precision, shown):
    traced = jax.jit(functools.partial(attention_fn, precision=precision)).trace(X, X, X)
    assert shown in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_promote_dtype_and_input_positions():
    def halve(arrays, dtype):
        return [x.astype(jnp.float16) for x in arrays]

    actual = attention_fn(X, X, X, promote_dtype=halve, input_positions=jnp.arange(2))
    assert actual.dtype == jnp.float16
    assert_close(actual, nnx.dot_product_attention(X, X, X))


def test_weights_are_saved_with_their_convention():
    key, ones = jax.random.key(0), np.ones((2, 6), np.float32)
    templates = [
        c.init(key, 2, 2)
        for c in (jaxops.LSTMWeights, jaxops.GRUWeights, jaxops.MultiHeadAttnWeights)
    ]
    saved = jax.tree.map(jnp.sin, templates)
    saved[1] = jaxops.GRUWeights.from_paddle(ones, ones, None, act_cand="relu")
    restored = serialization.from_bytes({"w": templates}, serialization.to_bytes({"w": saved}))["w"]
    assert jax.tree.structure(restored) == jax.tree.structure(saved)
    jax.tree.map(np.testing.assert_array_equal, restored, saved)
    with pytest.raises(ValueError, match="restore it into its own class"):
        serialization.from_bytes(templates[0], serialization.to_bytes(saved[1]))


def test_weights_made_before_flax_is_imported_are_saved_too():
    code = """
import jaxops, numpy
weights = jaxops.LSTMWeights(numpy.ones((1, 4)), numpy.ones((1, 4)))
from flax import serialization
print(*serialization.msgpack_restore(serialization.to_bytes(weights)))
"""
    fields = b"weight_x weight_h bias peephole act_gate act_cand act_cell"
    assert set(subprocess.check_output([sys.executable, "-c", code]).split()) == set(fields.split())
