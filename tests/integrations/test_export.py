"""Exported programs serialize, and give what the function gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ports import mxnet, paddle
from tests.support import assert_close, quick_jit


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


def layer(kind, *sizes):
    with jax.ensure_compile_time_eval():
        return getattr(jaxops, kind).init(jax.random.key(0), *sizes)


def recurrent(x):
    lengths = (3 * x[:, 0, 0]).astype(int)
    hidden = jaxops.lstm(x, layer("LSTMWeights", 4, 4), lengths=lengths).hidden
    return jaxops.gru(hidden, layer("GRUWeights", 4, 3), reverse=True)


def crf(x):
    transitions = np.float32(np.arange(16).reshape(4, 4) % 3)
    tags, score = jaxops.crf_decode(x, transitions, lengths=2)
    return (
        score,
        jaxops.crf_log_likelihood(x, 0, transitions),
        jaxops.crf_marginals(x, transitions),
        tags,
    )


def decoder(x):
    heads = jaxops.rope(
        jaxops.linear(x, np.eye(4, dtype=np.float32))[:, :, None], jnp.arange(x.shape[1])
    )
    heads = jaxops.update_cache(heads, heads[:, :1] * 2, 1)
    out = jaxops.dot_product_attention(
        heads, heads, heads, is_causal=True, sinks=np.ones(1), segment_ids=x[..., 0] > 0
    )
    weights = layer("MultiHeadAttnWeights", 4, 2)
    return jaxops.multi_head_attention(weights, out[:, :, 0], x, x, query_seq_lengths=2)


def mapped(x):
    attend = lambda x: jaxops.dot_product_attention(x, x, x)  # noqa: E731
    return jax.vmap(lambda x: jaxops.softmax(jaxops.layer_norm(attend(x[:, None]))))(x)


def ports(x):
    window, heads = {"w": 2, "symmetric": True}, x[:, :, None]
    score = mxnet.sldwin_atten_score(heads, heads, [2], **window)
    score *= mxnet.sldwin_atten_mask_like(score, [2], 3, **window)
    qk = mxnet.interleaved_matmul_encdec_qk(x[..., :2], x, heads=1)
    return (
        mxnet.sldwin_atten_context(score, heads, [2], **window),
        mxnet.interleaved_matmul_encdec_valatt(x, qk, heads=1),
        paddle.crfdecoding(x, np.ones((6, 4), np.float32)),
        paddle.lstmctht(paddle.vadd(x, x), x[..., :1]),
        jaxops.plus_eq(x[:1], jaxops.div_sqrt_dim(x)),
    )


def serving(x):
    pool, batch = x[:, :, None], x.shape[0]
    table, lengths = jnp.arange(batch)[::-1, None], jnp.full(batch, 3)
    pool = jaxops.write_pages(pool, pool[:, 0] * 2, jnp.arange(batch))
    plain = jaxops.paged_attention(pool[:, :1], pool, pool, table, lengths, return_residual=True)
    values, scale = jaxops.quantize(pool, jnp.int8)
    options = {"query_starts": jnp.arange(batch + 1), "key_scale": scale}
    packed = jaxops.paged_attention(pool[:, 0], values, pool, table, lengths, **options)
    tokens = jaxops.sample(jax.random.key(0), x, top_k=3, top_p=0.9)
    return jaxops.merge_attention(plain, plain), packed, tokens


def training(x):
    heads, labels = x[:, :, None], jnp.where(x[..., 0] > 0, 2, -100)
    y = jaxops.flex_attention(
        *[heads] * 3,
        score_mod=lambda score, b, h, q, k: score + jnp.tanh(x)[b, k, 0],
        mask_mod=lambda b, h, q, k: q >= k,
    )[:, :, 0]
    return jaxops.cross_entropy(y, labels) + jaxops.linear_cross_entropy(
        y, x[0, 0] * np.tri(4), labels
    )


def ordered(x):
    totals = jaxops.cumulative_sum(jaxops.sort(x, axis=1), axis=1, include_initial=True)
    segments = jaxops.segment_reduce(x, jnp.arange(x.shape[0]) % 2, "max", num_segments=2)
    return totals, jaxops.top_k(x, 2), jaxops.argsort(x), jaxops.any(x > 1, axis=1), segments


def speech(x):
    y = jaxops.rnn(x, layer("RNNWeights", "gru", 4, 3)).hidden
    best = jaxops.crf_decode(x, np.eye(4, dtype=np.float32), n_best=2)
    return jaxops.ctc_loss(y, [1, 2]), jaxops.ctc_align(y, [2]), jaxops.ctc_decode(y), best


def over_time(x):
    ops = (jaxops.max_with_index, jaxops.var, jaxops.vector_norm, jaxops.logsumexp)
    return [op(x, axis=(0, 1)) for op in ops], jaxops.layer_norm(x, axis=1)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["b, 6, 4", "b, t, 4"])
@pytest.mark.parametrize(
    "function",
    [recurrent, crf, decoder, mapped, ports, serving, training, ordered, speech, over_time],
)
def test_a_symbolic_batch_or_length_with_its_gradient(function, shape, rng):
    def with_gradient(x):
        results, pull = jax.vjp(lambda x: jax.tree.leaves(function(x))[0], x)
        return function(x), pull(jnp.cos(results))

    x = rng.normal(size=(3, 6, 4)).astype(np.float32)
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), x.dtype)
    exported = jax.export.export(jax.jit(with_gradient))(symbolic)
    assert_close(quick_jit(exported.call)(x), quick_jit(with_gradient)(x))
