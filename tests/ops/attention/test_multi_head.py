import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops import MultiHeadAttnWeights, multi_head_attention
from jaxops.enums import MultiHeadAttnWeightKind
from tests.golden import assert_matches, golden_cases, widened, with_gradients
from tests.support import assert_close, check_transformation

N = 2


def draw(rng, *shape):
    return rng.normal(size=shape).astype(np.float32)


def problem(rng, projections="qkvo", sizes=(5, 6, 7), batch=(2,)):
    """Returns weights with biases, and 4 queries on 6 keys. Projected sizes are 5, 5, 3 and 8."""
    inputs = dict(zip("qkvo", (*sizes, 3 if "v" in projections else sizes[2]), strict=True))
    fields = {}
    for letter, size in zip("qkvo", (5, 5, 3, 8), strict=True):
        if letter in projections:
            fields[f"{letter}_weights"] = draw(rng, N, size, inputs[letter]) / 2
            fields[f"{letter}_biases"] = draw(rng, 1 if letter == "o" else N, size)
    arrays = (draw(rng, *batch, n, size) for n, size in zip((4, 6, 6), sizes, strict=True))
    return MultiHeadAttnWeights(num_heads=N, **fields), *arrays


def oracle(weights, query, key, value, seen=True):
    heads = []
    for n in range(N):
        q, k, v = (
            x if weights[i] is None else x @ weights[i][n].T + weights[4 + i][n]
            for i, x in enumerate((query, key, value))
        )
        logits = jnp.where(seen, q @ k.mT / q.shape[-1] ** 0.5, -jnp.inf)
        heads.append(jax.nn.softmax(logits) @ v)
    if weights.o_weights is None:
        return jnp.concatenate(heads, axis=-1)
    return sum(head @ weights.o_weights[n].T for n, head in enumerate(heads)) + weights.o_biases[0]


@golden_cases("torch_mha")
def test_golden(case, x64):
    names = [name[2:] for name in case if name.startswith("d_") and name != "d_out"]

    def attend(arrays):
        state = {
            name.replace("out_proj_", "out_proj."): x
            for name, x in arrays.items()
            if "proj" in name
        }
        return multi_head_attention(
            MultiHeadAttnWeights.from_torch(state, case["heads"]),
            *(arrays[name] for name in ("query", "key", "value")),
            key_value_seq_lengths=case["lengths"],
            key_start=case["lo_win"][None],
            key_end=case["hi_win"][None],
        )

    out, gradients = with_gradients(attend, widened({n: case[n] for n in names}), case["d_out"])
    assert_matches(out, case["out"])
    for name, gradient in gradients.items():
        assert_matches(gradient, case[f"d_{name}"])


@pytest.mark.parametrize("projections", ["qkvo", "", "qo", "k", "vo"])
def test_each_projection_is_optional(rng, projections):
    arguments = problem(rng, projections, sizes=(5, 6 if "k" in projections else 5, 7))
    assert_close(jax.jit(multi_head_attention)(*arguments), jax.jit(oracle)(*arguments))


@pytest.mark.parametrize("name", ["vmap", "jvp"])
def test_transformations(rng, name):
    check_transformation(name, multi_head_attention, oracle, *problem(rng))


def test_beams_share_keys_and_values(rng):
    weights, _, key, value = problem(rng, batch=(2, 1))
    arguments = weights, draw(rng, 2, 3, 4, 5), key, value
    assert_close(multi_head_attention(*arguments), jax.jit(oracle)(*arguments))


def test_decoding_equals_the_full_pass(rng):
    weights, query, key, value = problem(rng)
    attend = functools.partial(multi_head_attention, weights, is_causal=True)
    rows = [attend(query[:, t : t + 1], key, value, query_offset=t + 2) for t in range(4)]
    assert_close(jnp.concatenate(rows, axis=1), attend(query, key, value, query_offset=2))


def test_padding_has_no_effect_even_if_nan(rng):
    arguments = *problem(rng), draw(rng, 2, 4, 8)
    queries = (np.arange(4) < np.array([[4], [2]]))[..., None]
    keys = np.array([[0, 1, 1, 1, 0, 1], [1, 1, 1, 0, 0, 0]], bool)

    def ours(*arguments):
        options = {"mask": keys[:, None, None], "query_seq_lengths": [4, 2]}
        return multi_head_attention(*arguments[:4], skip=arguments[4], **options)

    def expected(*arguments):
        return jnp.where(queries, oracle(*arguments[:4], keys[:, None]) + arguments[4], 0)

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(f, arguments):
        out, pull = jax.vjp(f, *arguments)
        return out, [x.pack() if hasattr(x, "pack") else x for x in pull(out)]

    real = queries, keys[..., None], keys[..., None], queries
    spoilt = [np.where(flags, x, np.nan) for flags, x in zip(real, arguments[1:], strict=True)]
    assert_close(both_passes(ours, (arguments[0], *spoilt)), both_passes(expected, arguments))


def test_a_nan_that_is_seen_is_kept(rng):
    weights, query, key, value = problem(rng)
    key[0, 1, 2] = np.nan
    out = multi_head_attention(weights, query, key, value)
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()


def test_residual_and_heads_first(rng):
    arguments = problem(rng)
    out, lse = multi_head_attention(*arguments, return_residual=True)
    swapped = multi_head_attention(*arguments, return_residual=True, heads_first=True)
    assert lse.shape == (2, 4, N)
    assert_close((out, *swapped), (multi_head_attention(*arguments), out, lse.mT))


def test_dropouts(rng):
    arguments, skip = problem(rng, batch=(64,)), draw(rng, 64, 4, 8)
    attend = functools.partial(multi_head_attention, *arguments, dropout_key=jax.random.key(1))
    inner = attend(dropout_rate=0.5)
    both = attend(dropout_rate=0.5, post_dropout_rate=0.25, skip=skip)
    kept = np.asarray(both != skip)
    assert not np.allclose(inner, attend(), atol=0.1)
    assert abs(kept.mean() - 0.75) < 0.04
    assert_close(both, np.where(kept, inner / 0.75, 0) + skip)


def test_the_result_has_the_querys_type(rng):
    weights, *inputs = problem(rng)
    narrow = [jnp.asarray(x, jnp.bfloat16) for x in inputs]
    out = multi_head_attention(weights, *narrow)
    assert out.dtype == jnp.bfloat16
    assert_close(out, jax.jit(oracle)(weights, *narrow))


def test_the_packed_layout_is_fixed():
    weights = MultiHeadAttnWeights(
        num_heads=2,
        o_biases=np.array([[23.0, 24]]),
        v_biases=np.array([[21.0], [22]]),
        k_biases=np.array([[19.0], [20]]),
        q_biases=np.array([[17.0], [18]]),
        o_weights=np.array([[[13.0], [14]], [[15], [16]]]),
        v_weights=np.array([[[7.0, 8, 9]], [[10, 11, 12]]]),
        k_weights=np.array([[[5.0]], [[6]]]),
        q_weights=np.array([[[1.0, 2]], [[3, 4]]]),
    )
    assert weights.pack().tolist() == list(range(1, 25))
    assert_close(weights.unpack(np.arange(1.0, 25)), weights)
    fewer = dataclasses.replace(weights, v_weights=None, v_biases=None, q_biases=None)
    assert fewer.pack().tolist() == [1, 2, 3, 4, 5, 6, 13, 14, 15, 16, 19, 20, 23, 24]
    assert fewer.unpack(fewer.pack()).v_weights is None
    with pytest.raises(ValueError, match=r"buffer must have shape .*\(24,\), got \(14,\)"):
        weights.unpack(fewer.pack())


def test_init_and_kinds():
    sizes = {"head_dim": 5, "key_dim": 6, "value_dim": 7, "out_dim": 8}
    init = functools.partial(MultiHeadAttnWeights.init, embed_dim=4, num_heads=3, **sizes)
    weights = jax.jit(init)(jax.random.key(0))
    shapes = [(3, 5, 4), (3, 5, 6), (3, 5, 7), (3, 8, 5), (3, 5), (3, 5), (3, 5), (1, 8)]
    assert [weights[kind].shape for kind in MultiHeadAttnWeightKind] == shapes
    assert weights["CUDNN_MH_ATTN_K_BIASES"] is weights[5] is weights.k_biases
    assert abs(weights.o_weights.std() - (2 / (8 + 15)) ** 0.5) < 0.04
    bare = jax.eval_shape(
        functools.partial(init, use_bias=False, dtype="float16"), jax.random.key(0)
    )
    assert [x.dtype for x in jax.tree.leaves(bare)] == [jnp.float16] * 4
    assert_close(bare.unpack(weights.pack()[:375]), jax.tree.leaves(weights)[:4])


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({"q_weights": np.ones((3, 5, 5))}, {}, r"q_weights must have shape .*\(2, any, any\)"),
        ({"k_weights": np.ones((2, 5, 9))}, {}, "key must have a last axis of size 9"),
        ({"k_weights": None, "k_biases": None}, {}, "one size after projection, got 5 and 6"),
        ({"o_weights": np.ones((2, 8, 4))}, {}, r"o_weights must have shape .*3\]"),
        ({"v_biases": np.ones(6)}, {}, r"v_biases must have shape .*\(2, 3\)"),
        ({"q_weights": None}, {}, "q_biases needs q_weights"),
        ({}, {"skip": np.ones((2, 4, 5))}, "skip must broadcast"),
        ({}, {"post_dropout_rate": 0.1}, "needs a dropout_key"),
        ({}, {"post_dropout_rate": 1.5}, "post_dropout_rate must lie"),
    ],
)
def test_bad_arguments(rng, fields, options, message):
    weights, *inputs = problem(rng)
    with pytest.raises(ValueError, match=message):
        multi_head_attention(dataclasses.replace(weights, **fields), *inputs, **options)


@pytest.mark.parametrize(
    ("state", "heads", "message"),
    [
        ({"bias_k": np.ones(4)}, 2, "add_bias_kv"),
        ({"in_proj_weight": np.ones((4, 4))}, 2, r"in_proj_weight must have shape .*\(12, 4\)"),
        ({"in_proj_weight": np.ones((12, 4))}, 3, "num_heads must divide"),
        ({}, 2, "state_dict must hold"),
    ],
)
def test_bad_state_dicts(state, heads, message):
    with pytest.raises(ValueError, match=message):
        MultiHeadAttnWeights.from_torch({"out_proj.weight": np.ones((4, 4)), **state}, heads)


@pytest.mark.torch
def test_a_live_torch_module():
    torch = pytest.importorskip("torch")
    module = torch.nn.MultiheadAttention(6, 2, batch_first=True, dtype=torch.float64)
    torch.nn.init.normal_(module.in_proj_bias)
    weights = MultiHeadAttnWeights.from_torch(dict(module.named_parameters()), 2)
    x = torch.randn(2, 5, 6, dtype=torch.float64)
    out = jaxops.multi_head_attention(weights, x, x, x)
    torch.testing.assert_close(out, module(x, x, x)[0], rtol=0, atol=1e-12)


def test_a_weight_that_would_be_dropped_is_named():
    state = {"in_proj_weight": np.ones((12, 4)), "out_proj.weight": np.ones((4, 4))}
    with pytest.raises(ValueError, match=r"holds in_proj\.bias, .* correct the spelling"):
        MultiHeadAttnWeights.from_torch(state | {"in_proj.bias": np.ones(12)}, 2)


def test_a_pickle_of_version_0_1_opens():
    stored = (
        b"cjaxops.ops.multi_head_attention_weights\nMultiHeadAttnWeights\n)\x81"
        b"}X\t\x00\x00\x00num_headsK\x02sb."
    )
    assert pickle.loads(stored) == MultiHeadAttnWeights(2)
