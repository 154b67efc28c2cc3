"""`flex_attention` and `create_block_mask` against whole matrices in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.numerics import mods
from jaxops.ops.attention import functions, score_forms
from jaxops.ops.attention.canonical import _ATTENTION
from jaxops.xla.attention import online
from tests.backends import on, on_each
from tests.ops.attention import flex
from tests.ops.attention.flex import CASES, PADDED, check, draw
from tests.support import TRANSFORMATIONS, assert_close, check_transformation, retarget, temporaries

each, tiled = on_each(_ATTENTION), on_each(_ATTENTION, reference=False)
ZEROS, TOY = np.zeros((3, 1, 1), "f"), np.float32([10, 20, 60]).reshape(3, 1, 1)


def causal(b, h, q, k):
    return q >= k


@tiled
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name, implementation, rng):
    check(CASES[name], draw(rng, 300, 333), implementation=implementation)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("form", ["reference", "accelerator", "decoding"])
def test_the_other_forms(form, name, monkeypatch, rng):
    if form == "accelerator":
        retarget(monkeypatch, platform="other")
    case, queries = CASES[name], {"reference": 140, "accelerator": 301, "decoding": 1}[form]
    if form == "decoding":
        case = dataclasses.replace(case, options=case.options | {"query_offset": [530, 77]})
    implementation = "reference" if form == "reference" else "xla"
    check(case, draw(rng, queries, 600), implementation=implementation)


@pytest.mark.slow
@tiled
def test_long_rows_with_a_learnt_table_of_bfloat16(rng):
    """A sum in the table's own type would stall."""
    *arrays, table = draw(rng, 200, 1300, dtype="bfloat16")
    check(CASES["relative"], (*arrays, table.astype(jnp.bfloat16)))


@pytest.mark.slow
@each
@pytest.mark.parametrize("name", PADDED)
def test_what_the_functions_hide_is_padding(name, implementation, rng):
    arrays = draw(rng, 40, 270)
    check(PADDED[name], arrays, flex.with_nan_in_padding(*arrays), implementation=implementation)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.parametrize("case", ["logarithm", pytest.param("squashed", marks=pytest.mark.slow)])
def test_transformations(case, name, rng):
    arrays = draw(rng, 20, 20 if case == "logarithm" else 270, size=4)
    check_transformation(name, CASES[case].ours, CASES[case].expected, *arrays)


@each
def test_nan_on_hidden_pairs_reaches_no_gradient(implementation):
    def total(a):
        score_mod = lambda score, b, h, t, s: score + a * jnp.log(t - s + 1)  # noqa: E731
        options = {"is_causal": True, "implementation": implementation}
        return jaxops.flex_attention(ZEROS, ZEROS, TOY, score_mod=score_mod, **options).sum()

    np.testing.assert_allclose(jax.value_and_grad(total)(0.0), [55, -11.367], rtol=1e-4)


@each
@pytest.mark.parametrize("factor", [None, 2.0])
def test_a_score_of_minus_infinity_hides_its_key(factor, implementation):
    def total(w):
        def score_mod(score, b, h, t, s):
            return (score if factor is None else score * factor) + jnp.log(w[s] * (t > 0))

        return jaxops.flex_attention(
            ZEROS, ZEROS, TOY, score_mod=score_mod, implementation=implementation
        ).sum()

    assert_close(jax.value_and_grad(total)(jnp.array([1.0, 1, 0])), (30, np.array([-5, 5, 0])))


@each
def test_the_score_has_its_cap_and_bias_and_may_hide_itself(implementation):
    def positive(score, *_):
        return jnp.where(score > 0, jnp.log(score), -jnp.inf)

    def total(bias):
        options = {"bias": bias, "implementation": implementation, "logits_soft_cap": 0.1}
        return jaxops.flex_attention(ZEROS, ZEROS, TOY, score_mod=positive, **options).ravel()

    bias = np.float32([[1, 3, -1], [0, -2, -np.inf], [0, 0, 7]])
    out, pull = jax.vjp(total, bias)
    assert_close(out, np.array([17.5, 0, 60]))
    assert_close(pull(jnp.ones(3))[0], np.array([[-1.875, 0.625, 0], [0] * 3, [0] * 3]))


def test_without_functions_it_is_dot_product_attention(rng):
    query, key, value, _ = draw(rng, 30, 30)
    options = {"dropout_rate": 0.3, "dropout_key": jax.random.key(0), "heads_first": True}
    arrays = [x.swapaxes(1, 2) for x in (query, key, value)]
    expected = jaxops.dot_product_attention(*arrays, **options, is_causal=True)
    assert_close(jaxops.flex_attention(*arrays, **options, is_causal=True), expected)
    assert_close(jaxops.flex_attention(*arrays, **options, mask_mod=causal), expected)


def test_several_batch_axes_count_as_one_and_none_is_zero(rng):
    query, key, value, table = draw(rng, 9, 300)
    case = flex.fixed(flex.squashed, flex.documents, is_causal=True, query_offset=50)
    expected = case.ours(query, key, value, table).output
    assert_close(case.ours(query[:, None], key[:, None], value[:, None], table)[0][:, 0], expected)
    assert_close(case.ours(query[0], key[0], value[0], table).output, expected[0])


@pytest.mark.parametrize(
    ("function", "has_bias", "has_rest"),
    [
        (lambda s, b, h, q, k: (q - k) * 0.5 + s - h, True, False),
        (lambda s, b, h, q, k: jnp.where(q > k, jnp.where(h > 0, s + 1, s), -jnp.inf), True, False),
        (lambda s, b, h, q, k: s + s, False, True),
        (lambda s, b, h, q, k: 1 - s, False, True),
        (lambda s, b, h, q, k: jnp.where(s > 0, s, -jnp.inf), False, True),
        (lambda s, b, h, q, k: jnp.where(q > k, s, 0.0), False, True),
        (lambda s, b, h, q, k: jnp.where(q > k, 2 * s, -jnp.inf), True, True),
        (lambda s, b, h, q, k: s.astype(jnp.bfloat16), False, True),
    ],
)
def test_a_function_that_only_adds_becomes_a_bias(function, has_bias, has_rest):
    parts = score_forms.split(*functions.read_score_mod(function, np.float32))
    assert [part is not None for part in parts] == [has_bias, has_rest]


@pytest.mark.parametrize("size", [128, 50, 1000])
@pytest.mark.parametrize("function", [flex.documents, flex.by_head, flex.window_and_start])
def test_a_block_mask_has_the_blocks_of_its_matrix(function, size):
    mask_mod = functools.partial(function, None)
    mask = jaxops.create_block_mask(mask_mod, 2, 4, 300, 333, block_size=size)
    matrix = np.asarray(mask_mod(*np.indices((2, 4, 300, 333))))
    blocks = np.broadcast_to(mask.blocks, (2, 4, -(-300 // size), -(-333 // size)))
    for b, h, i, j in np.ndindex(blocks.shape):
        block = matrix[b, h, i * size : (i + 1) * size, j * size : (j + 1) * size]
        assert blocks[b, h, i, j] == int(block.any()) + int(block.all())


@pytest.mark.slow
@tiled
@pytest.mark.parametrize(
    ("batch", "size", "options"),
    [
        (2, 50, {}),
        (None, 128, {}),
        (2, 128, {"query_offset": [200, 0]}),
        (2, 128, {"mask_mod": causal}),
    ],
)
def test_a_block_mask_passes_through_jit(batch, size, options, rng):
    query, key, value, _ = draw(rng, 300, 333)
    ids = jnp.arange(600) // jnp.array([[150], [37]])

    @jax.jit
    def create(ids):
        same = lambda b, h, q, k: ids[b, q] == ids[b, k]  # noqa: E731
        return jaxops.create_block_mask(same, batch, None, 300, 333, block_size=size)

    attend = jax.jit(
        lambda mask: jaxops.flex_attention(query, key, value, block_mask=mask, **options)
    )
    positions = np.arange(300) + np.reshape(options.get("query_offset", 0), (-1, 1))
    matrix = ids[np.arange(2)[:, None], positions][:, None, :, None] == ids[:, None, None, :333]
    matrix &= np.tri(300, 333, dtype=bool) | ("mask_mod" not in options)
    with jax.checking_leaks():
        actual = attend(create(ids))
    expected = jax.nn.dot_product_attention(query, key, value, mask=matrix)
    assert_close(actual, expected * matrix.any(-1)[:, 0, :, None, None])  # Some queries see no key.


@on("xla")
def test_hidden_blocks_are_skipped(monkeypatch):
    pairs, load = [], online.load_chunk

    def counted(tile, first, length):
        jax.debug.callback(lambda: pairs.append(tile.plan.queries * length), ordered=True)
        return load(tile, first, length)

    monkeypatch.setattr(online, "load_chunk", counted)
    x = jnp.ones((4096, 1, 4))
    jaxops.flex_attention(x, x, x, mask_mod=functools.partial(flex.window_and_start, None))
    jax.effects_barrier()
    assert 0 < sum(pairs) <= 4096 * 768


@tiled
def test_the_gradient_of_a_relative_table_is_linear_in_memory():
    def total(x, table):
        score_mod, mask_mod = functools.partial(flex.relative, table), causal
        return jaxops.flex_attention(x, x, x, score_mod=score_mod, mask_mod=mask_mod).sum()

    x, table = jax.ShapeDtypeStruct((1, 16384, 4, 64), "f"), np.ones((4, 9), "f")
    assert temporaries(jax.grad(total, (0, 1)), x, table) < 200 * 2**20


def test_an_eager_call_compiles_once_and_sees_what_has_changed(caplog):
    state = {"slopes": jnp.zeros(1), "factor": 1.0}
    changed = jnp.full(1, np.log(2), "f")

    def score_mod(score, b, h, q, k):
        return score + jax.nn.relu(state["slopes"][h]) * k * state["factor"]

    attend = functools.partial(jaxops.flex_attention, ZEROS, ZEROS, TOY, score_mod=score_mod)
    assert attend(mask_mod=lambda b, h, q, k: k < 2)[0].item() == 15
    state["slopes"] = changed
    with jax.log_compiles():
        out = attend(mask_mod=lambda b, h, q, k: k < 2)
    assert "Compiling" not in caplog.text
    assert out[0].item() == pytest.approx(50 / 3)
    state["factor"] = 2.0
    assert attend(mask_mod=lambda b, h, q, k: k < 2)[0].item() == pytest.approx(18)


def test_functions_that_differ_only_in_a_derivative_rule_are_told_apart():
    def with_slope(slope):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda t, *_: slope * t)
        return mods.trace(function, np.float32)[0]

    assert with_slope(1.0) != with_slope(2.0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score_mod": lambda s, b, h, q, k: s * jnp.ones(2)}, r"score_mod must .* shape \(2,\)"),
        ({"score_mod": lambda s, b, h, q, k: q > k}, "score_mod must return a floating"),
        ({"score_mod": lambda s, b, h, q, k: None}, "score_mod must return one scalar"),
        ({"score_mod": causal}, r"score_mod failed on the scalars \(score, b"),
        ({"score_mod": lambda s, b, h, q, k: s + np.ones(2)[h]}, "score_mod .* not NumPy"),
        ({"mask_mod": lambda b, h, q, k: q - k}, "mask_mod must return a boolean"),
        ({"mask_mod": lambda b, h, q, k: q > k and k > 0}, "mask_mod gets traced scalars"),
        ({"mask_mod": np.ones((3, 3), bool)}, "mask_mod must be a function"),
        ({"block_mask": causal}, "block_mask must be a BlockMask"),
        ({"block_mask": (None, None, 3, 4)}, "block_mask was made for"),
        ({"block_mask": (2, None, 3, 3)}, "block_mask was made for"),
        ({"block_mask": (None, None, -3, 3)}, "queries must be at least 0"),
        ({"query_offset": 2**31}, "query_offset must be between"),
        ({"enable_gqa": True}, "no option 'enable_gqa'"),
    ],
)
def test_errors(options, message):
    def attend(block_mask=None, **options):
        if isinstance(block_mask, tuple):
            block_mask = jaxops.create_block_mask(causal, *block_mask)
        return jaxops.flex_attention(ZEROS, ZEROS, TOY, block_mask=block_mask, **options)

    with pytest.raises((TypeError, ValueError), match=message):
        attend(**options)


@pytest.mark.parametrize("shape", [(0, 3, 300), (2, 0, 300), (2, 3, 0)])
def test_empty_axes(shape, rng):
    batch, queries, keys = shape
    query, key, value, table = draw(rng, queries, keys)
    out, _ = CASES["squashed"].ours(query[:batch], key[:batch], value[:batch], table)
    assert_close(out, np.zeros_like(query[:batch]))
