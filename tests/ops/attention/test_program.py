"""What the compiled program looks like: its memory, its size, and the work that it skips."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import cpu
from jaxops.ops.attention.canonical import _ATTENTION
from jaxops.xla.attention import online, widths
from jaxops.xla.attention.tile import Tile
from tests.backends import on, on_each
from tests.support import assert_close

MIB = 2**20
pytestmark, tiled = on("xla"), on_each(_ATTENTION, reference=False)
causal = functools.partial(jaxops.dot_product_attention, is_causal=True)


def compile_at(function, length, heads=8):
    x = jax.ShapeDtypeStruct((1, length, heads, 64), jnp.float32)
    return jax.jit(function).lower(x, x, x).compile()


def temporaries(program):
    return program.memory_analysis().temp_size_in_bytes


def gradient(*arrays):
    return jax.grad(lambda *a: jnp.square(causal(*a)).sum(), (0, 1, 2))(*arrays)


@tiled
def test_long_forward_pass_needs_tens_of_mib():
    assert temporaries(compile_at(causal, 16384)) < 50 * MIB


@tiled
def test_long_gradient_is_linear_in_memory_and_constant_in_size():
    short, long = (compile_at(gradient, length) for length in (16384, 163840))
    assert temporaries(short) < 160 * MIB
    assert temporaries(long) <= 10 * temporaries(short)
    assert long.as_text().count(" = ") <= short.as_text().count(" = ")


@pytest.mark.slow
@pytest.mark.parametrize("function", [causal, gradient])
def test_forward_mode_is_linear_in_memory(function):
    def pushed(*arrays):
        return jax.jvp(function, arrays, arrays)

    short, long = (temporaries(compile_at(pushed, length, heads=2)) for length in (4096, 16384))
    assert long <= 4 * short


@tiled
def test_a_broadcast_bias_is_never_expanded():
    def with_bias(q, k, v):
        return jax.grad(lambda bias: causal(q, k, v, bias).sum())(k[0, :, 0, 0])

    assert temporaries(compile_at(with_bias, 16384, heads=2)) < 64 * MIB


@pytest.mark.parametrize(("queries", "keys"), [(1, 2048), (64, 2048), (64, 512)])
def test_keys_past_a_traced_position_are_not_visited(queries, keys, monkeypatch):
    visited = []

    def spy(load, tile, first, length):
        jax.debug.callback(lambda first: visited.append(int(first) + length), first)
        return load(tile, first, length)

    for module in (online, widths):
        monkeypatch.setattr(module, "load_chunk", functools.partial(spy, module.load_chunk))
    q, cache = jnp.ones((queries, 1, 5)), jnp.ones((keys, 1, 5))
    decode = jax.jit(jax.vmap(lambda offset: causal(q, cache, cache, query_offset=offset)))
    decode(jnp.array([100, 150])).block_until_ready()
    jax.effects_barrier()
    assert max(visited) == 256


def test_an_accelerator_gets_large_tiles_over_all_heads():
    x = jax.ShapeDtypeStruct((2, 4096, 8, 64), jnp.bfloat16)
    for platform in ("cuda", "tpu"):
        text = jax.jit(gradient).trace(x, x, x).lower(lowering_platforms=(platform,)).as_text()
        products = re.findall(r"dot_general.*-> tensor<([\dx]+)xf32>", text)
        assert products
        assert all(re.fullmatch(r"2x8x\d{4}x\d+", shape) for shape in products)


@pytest.mark.parametrize(("length", "residual"), [(512, False), (1024, False), (1024, True)])
def test_the_cpu_never_stores_the_logits(length, residual):
    program = compile_at(functools.partial(causal, return_residual=residual), length, heads=16)
    # XLA fuses a softmax between two products from this release on.
    fuses = jax.__version_info__ >= (0, 12)
    assert not (fuses and stores_logits(program))


def stores_logits(program):
    """Looks for a tile of 16 heads' logits among the results of fusions."""
    return bool(re.search(r"f32\[16,(?:128|256),\d{3,}\]\S* fusion", program.as_text()))


def test_stored_logits_would_be_found():
    unfused = functools.partial(
        jaxops.flex_attention, score_mod=lambda x, *_: x * x, is_causal=True
    )
    assert stores_logits(compile_at(unfused, 1024, heads=16))


@pytest.mark.parametrize(("length", "products"), [(64, 5), (1100, 7)])
def test_the_gradient_of_short_rows_needs_no_forward_pass(length, products):
    def pulled(*arrays):
        return jax.vjp(jaxops.dot_product_attention, *arrays)[1](arrays[0])

    text = compile_at(pulled, length, heads=1).as_text()
    # Long rows have one more product, which runs only for a log-sum-exp that is coarsely rounded.
    assert text.count(" dot(") == products + (length > 1024)


@tiled
def test_decoding_reads_the_cache_in_place():
    q = jax.ShapeDtypeStruct((1, 1, 16, 128), jnp.float32)
    cache = jax.ShapeDtypeStruct((1, 256, 16, 128), jnp.float32)
    program = jax.jit(jaxops.dot_product_attention).lower(q, cache, cache).compile()
    assert temporaries(program) < cache.size * 4 / 2


def test_products_honour_the_default_precision():
    def precise(*arrays):
        with jax.default_matmul_precision("highest"):
            return causal(*arrays).sum()

    x = jnp.ones((8, 1, 4))
    for transform in (jax.grad, jax.jacfwd):
        text = jax.jit(transform(precise)).lower(x, x, x).as_text()
        products = re.findall(r"dot_general.*", text)
        assert products
        assert all("HIGHEST" in product for product in products)


def test_an_eager_decoding_loop_compiles_once(caplog):
    q, cache = jnp.ones((1, 3, 7)), jnp.ones((6, 3, 7))
    with jax.log_compiles():
        for position in range(6):
            causal(q, cache, cache, query_offset=position, key_value_seq_lengths=position + 1)
    assert caplog.text.count("Compiling jit(attention)") == 1


def test_each_new_scale_in_an_array_compiles_nothing(caplog):
    x, scales = jnp.ones((3, 2, 7)), [jnp.float32(0.1), jnp.float32(0.2), np.array(0.3, np.float32)]
    with jax.log_compiles():
        for scale in scales:
            causal(x, x, x, scale=scale)
    assert caplog.text.count("Compiling jit(attention)") == 1


def test_a_checkpoint_policy_can_keep_the_output_and_the_log_sum_exp():
    def products(*names):
        policy = jax.checkpoint_policies.save_only_these_names(*names)
        block = jax.checkpoint(lambda *a: jnp.sin(causal(*a)), policy=policy)
        x = jax.ShapeDtypeStruct((1, 2048, 1, 64), jnp.bfloat16)
        text = str(jax.make_jaxpr(jax.grad(lambda *a: block(*a).sum()))(x, x, x))
        return len(re.findall(r"call=dot_product_attention\b", text))

    assert products() == 2
    assert products("attention_output", "attention_log_sum_exp") == 1


def test_a_symbolic_batch_stays_linear_in_memory():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4096, 8, 64"), jnp.float32)
    assert jaxops.explain(causal, x, x, x)[0].implementation == "xla"
    concrete = [jax.ShapeDtypeStruct((4, 4096, 8, 64), jnp.float32)] * 3
    for function, arrays in [(causal, 4), (gradient, 8)]:
        exported = jax.export.export(jax.jit(function))(x, x, x)
        used, usual = (
            temporaries(jax.jit(f).lower(*concrete).compile()) for f in (exported.call, function)
        )
        # The loop copies one sequence's query, key, value and output, and any gradient of each.
        # Its logits would be 512 MiB.
        assert used <= usual + arrays * 8 * MIB


@pytest.mark.parametrize("batch", [1, 3, 5, 7, 8])
def test_decoding_on_few_heads_copies_no_keys_at_any_batch(batch):
    q, cache = (jax.ShapeDtypeStruct((batch, *s, 64), jnp.float32) for s in [(1, 9), (4096, 3)])
    text = jax.jit(jaxops.dot_product_attention).lower(q, cache, cache).as_text()
    assert "dot_general" not in text
    # Small steps would leave a thread idle, so they take more keys.
    assert (f"{batch}x1024x3x32xf32" in text) == (batch <= 5)


@pytest.mark.parametrize("gradient_too", [False, True])
@pytest.mark.parametrize(
    ("shape", "is_causal"),
    [((64, 128, 12, 64), False), ((8, 1024, 12, 64), True), ((1, 16384, 8, 64), True)],
)
def test_the_work_in_a_step_grows_with_the_cores(shape, is_causal, gradient_too, monkeypatch):
    steps, begin = [], Tile.__init__

    def noted(tile, problem, plan, *arguments, **options):
        steps.append(np.prod(plan.block) * plan.queries * plan.keys)
        begin(tile, problem, plan, *arguments, **options)

    def least_work(cores):
        monkeypatch.setattr(cpu, "cores", lambda: cores)
        jax.clear_caches()
        steps.clear()
        total = lambda x: jaxops.dot_product_attention(x, x, x, is_causal=is_causal).sum()  # noqa: E731
        jax.eval_shape(jax.grad(total) if gradient_too else total, jax.ShapeDtypeStruct(shape, "f"))
        return min(steps)

    monkeypatch.setattr(Tile, "__init__", noted)
    two, eight, many = map(least_work, (2, 8, 64))
    jax.clear_caches()
    assert eight >= 2 * two
    assert many >= 8 * two


def test_the_tiles_for_many_cores_give_the_same_results(monkeypatch, rng):
    arrays = rng.normal(size=(3, 1, 2300, 2, 8)).astype("f")
    expected = gradient(*arrays)
    monkeypatch.setattr(cpu, "cores", lambda: 64)
    jax.clear_caches()
    assert_close(gradient(*arrays), expected)
    jax.clear_caches()
