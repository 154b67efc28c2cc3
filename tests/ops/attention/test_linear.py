"""`linear_attention` against its definition, one head and one step at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import cpu
from jaxops.ops.attention.linear import _OP
from tests.backends import on, on_each
from tests.llvm.kernels import BARE, PLANS
from tests.support import (
    as_float64,
    assert_close,
    check_transformation,
    quick_jit,
    temporaries,
)

every_backend, fast_backends = on_each(_OP), on_each(_OP, reference=False)


def oracle(query, key, value, log_decay=None, beta=None, initial_state=None, **options):
    """Takes one batch axis, and operands in their full shapes."""
    (batch, steps, heads, columns), size = value.shape, key.shape[-1]
    ids = np.broadcast_to(options.get("segment_ids", 0), (batch, steps))
    starts = np.diff(ids, prepend=ids[:, :1]) != 0
    valid = np.arange(steps) < np.broadcast_to(options.get("lengths", steps), batch)[:, None]

    def step(state, inputs):
        q, k, v, g, b, start, valid = inputs
        s = jnp.where(start, 0, state) * jnp.exp(g).reshape(-1, 1)
        s += jnp.outer(k, v if beta is None else b * (v - k @ s))
        return jnp.where(valid, s, state), valid * options.get("scale", size**-0.5) * q @ s

    def head(state, *inputs):
        return jax.lax.scan(step, state, inputs)[::-1]

    query, key = (jnp.repeat(x, heads // x.shape[2], 2) for x in (query, key))
    g, b = (jnp.zeros(value.shape[:3]) if x is None else x for x in (log_decay, beta))
    state = jnp.zeros((batch, heads, size, columns)) if initial_state is None else initial_state
    sequence = jax.vmap(head, (0, 1, 1, 1, 1, 1, None, None), (1, 0))
    return jax.vmap(sequence)(state, query, key, value, g, b, starts, valid)


def draw(rng, shape, decay="head", delta=True, state=True, dtype="float32"):
    """`shape` is B, T, K, N, H and V."""
    b, t, k, n, h, v = shape
    key = rng.normal(size=(b, t, k, h))
    arrays = {
        "query": rng.normal(size=key.shape),
        "key": key / np.linalg.norm(key, axis=-1, keepdims=True),
        "value": rng.normal(size=(b, t, n, v)),
    }
    if decay:
        arrays["log_decay"] = -rng.exponential(0.1, (b, t, n, h)[: 4 if decay == "row" else 3])
    if delta:
        arrays["beta"] = rng.uniform(0, 2, (b, t, n))
    arrays = {name: x.astype(jnp.dtype(dtype)) for name, x in arrays.items()}
    if state:
        arrays["initial_state"] = rng.normal(size=(b, n, h, v)).astype(np.float32)
    return arrays


def with_gradients(function, arrays, **options):
    results, pull = jax.vjp(lambda arrays: tuple(function(**arrays, **options)), arrays)
    weights = tuple(np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in results)
    return results, pull(weights)[0]


def expect(arrays, **options):
    with jax.enable_x64(True):
        wide = jax.tree.map(as_float64, arrays)
        return quick_jit(lambda xs: with_gradients(oracle, xs, **options))(wide)


def run(arrays, **options):
    """Traces the options too."""
    return quick_jit(lambda xs, o: with_gradients(jaxops.linear_attention, xs, **o))(
        arrays, options
    )


def packing(rng, steps):
    ids = np.cumsum(rng.random((3, steps)) < 0.08, 1) % 2
    ids[0, 16:] += 2  # A segment that starts with a chunk.
    return {"lengths": np.array([steps, steps // 2, 0]), "segment_ids": ids}


@every_backend
@pytest.mark.parametrize(
    ("shape", "decay", "delta", "packed"),
    [
        ((3, 70, 2, 4, 12, 40), "head", True, True),
        ((3, 37, 1, 1, 9, 7), "row", True, True),
        ((1, 65, 1, 3, 1, 64), None, False, False),
        pytest.param((3, 35, 1, 2, 7, 1), "row", False, True, marks=pytest.mark.slow),
        pytest.param((2, 1, 1, 2, 80, 33), "row", True, False, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients(shape, decay, delta, packed, rng):
    arrays = draw(rng, shape, decay, delta, state=bool(decay))
    options = packing(rng, shape[1]) if packed else {}
    assert_close(run(arrays, **options), expect(arrays, **options))


@on("llvm")
@pytest.mark.parametrize(
    ("plan", "decay", "dtype"),
    [
        pytest.param(BARE, "row", "float16", marks=pytest.mark.slow),
        (PLANS["avx512"], "head", "float32"),
        ({**PLANS["avx2"], "checked": False}, "row", "bfloat16"),
    ],
)
def test_each_plan_with_wild_lengths_and_many_cores(plan, decay, dtype, rng, monkeypatch):
    monkeypatch.setattr(cpu, "cores", lambda: 4)  # Heads and strips are cut into parts.
    arrays = draw(rng, (3, 33, 1, 2, 19, 70), decay, dtype=dtype)
    with cpu.override_cpu(**plan):
        actual = run(arrays, lengths=np.array([2**31 - 1, 17, -(2**31)], np.int32))
    assert_close(actual, expect(arrays, lengths=[33, 17, 0]), dtype)


@every_backend
def test_padding_may_hold_anything(rng):
    arrays, options = draw(rng, (3, 20, 1, 2, 4, 4)), packing(rng, 20)
    spoilt = jax.tree.map(np.copy, arrays)
    for name in arrays.keys() - {"initial_state"}:
        spoilt[name][1, 10:], spoilt[name][2] = np.nan, np.inf
    function = quick_jit(lambda xs: with_gradients(jaxops.linear_attention, xs, **options))
    jax.tree.map(np.testing.assert_array_equal, function(spoilt), function(arrays))
    np.testing.assert_array_equal(function(spoilt)[0][1][2], arrays["initial_state"][2])


@every_backend
def test_a_nan_shows_in_its_own_head(rng):
    function = quick_jit(jaxops.linear_attention)
    for name in ("key", "value", "log_decay", "beta"):
        arrays = draw(rng, (1, 5, 2, 2, 3, 3))
        arrays[name][0, 2, 0] = np.nan
        output, state = function(**arrays)
        assert np.isnan(output[0, 2:, 0]).all(), name
        assert np.isnan(state[0, 0]).all(), name
        assert np.isfinite(output[0, :, 1]).all()


@every_backend
def test_a_nan_stays_in_its_segment(rng):
    segments, clean = np.repeat([0, 1, 2], [3, 4, 2]), draw(rng, (1, 9, 1, 2, 3, 3))
    function = quick_jit(functools.partial(jaxops.linear_attention, segment_ids=segments))
    expected = function(**clean)
    for name in clean:
        arrays, spoiled = jax.tree.map(np.copy, clean), 0 if name == "initial_state" else 1
        arrays[name][0, 4 * spoiled] = np.nan
        output, state = function(**arrays)
        assert np.isnan(output[0, 4 * spoiled, 0]).all(), name
        others = segments != spoiled
        assert_close((output[0, others], state), (expected.output[0, others], expected.state))


@pytest.mark.parametrize(
    ("implementation", "decay"), [("llvm", "row"), ("xla", "row"), ("xla", "head")]
)
def test_strong_decay_costs_no_accuracy(implementation, decay, rng):
    arrays = draw(rng, (3, 70, 1, 1, 4, 4), decay)
    g = arrays["log_decay"]
    g[0], g[1, ::7], g[2, :40] = -30, -np.inf, -3e4
    with jaxops.use_implementation(implementation):
        actual, expected = run(arrays), expect(arrays)
    assert_close(actual, expected)
    assert_close(actual[1]["log_decay"][0], expected[1]["log_decay"][0])  # It is near 1e-13.
    assert not actual[1]["log_decay"][1, ::7].any()


@fast_backends
def test_one_key_a_thousand_times(rng):
    arrays = draw(rng, (1, 1000, 1, 1, 8, 8), decay=None)
    arrays["key"][:], arrays["beta"][:] = arrays["key"][0, 0], 1
    with jax.enable_x64(True):
        expected = oracle(**jax.tree.map(as_float64, arrays))
    assert_close(jaxops.linear_attention(**arrays), expected)


@fast_backends
def test_pieces_equal_the_whole(rng):
    arrays, state, outputs = draw(rng, (2, 9, 1, 2, 4, 5), state=False), None, []
    for piece in (slice(0, 7), slice(7, 7), slice(7, 8), slice(8, 9)):
        part = {name: x[:, piece] for name, x in arrays.items()}
        output, state = jaxops.linear_attention(**part, initial_state=state)
        outputs.append(output)
    assert_close((np.concatenate(outputs, 1), state), oracle(**arrays))


def test_operands_broadcast(rng):
    query, key, value, state = draw(rng, (2, 5, 1, 3, 4, 2), None, False).values()
    decay, ids = np.log([0.5, 0.9, 1], dtype="f"), np.array([0, 2**32, 2**32, 0, 0])
    shared = {"log_decay": decay, "beta": 1, "initial_state": state[0], "segment_ids": ids}
    call = functools.partial(jaxops.linear_attention, query[0], key[:1], value, lengths=4, **shared)
    query, key, state = (x[:1].repeat(2, 0) for x in (query, key, state))
    full = np.broadcast_to(decay, (2, 5, 3)), np.ones((2, 5, 3)), state
    expected = oracle(query, key, value, *full, segment_ids=ids, lengths=4, scale=3.0)
    assert_close(call(scale=3), expected)
    assert_close(jax.jit(lambda scale: call(scale=scale))(3), expected)


@pytest.mark.parametrize("axis", [0, 1, 3, 4, 5])
def test_an_empty_axis(axis):
    b, t, k, n, h, v = (0 if i == axis else 2 for i in range(6))
    query = jnp.ones((b, t, k, h))
    output, state = jaxops.linear_attention(query, query, jnp.ones((b, t, n, v)), beta=0.5)
    assert (output.shape, state.shape) == ((b, t, n, v), (b, n, h, v))
    assert not output.any()
    assert not state.any()


def test_dtypes(rng, x64):
    arrays = draw(rng, (1, 70, 1, 1, 3, 3), dtype="float64")
    wide = arrays | {"initial_state": as_float64(arrays["initial_state"])}
    assert_close(jaxops.linear_attention(**arrays), oracle(**wide), "float64")
    half = jnp.ones((2, 1, 1), jnp.bfloat16)
    for value, dtype in [(half, jnp.bfloat16), (half.astype("float32"), jnp.float32)]:
        results = jax.eval_shape(lambda v: jaxops.linear_attention(half, half, v, beta=0.5), value)
        assert [y.dtype for y in results] == [dtype, jnp.float32]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *((name, "llvm") for name in ("vmap_last", "vmap_grad", "scan_checkpoint", "jvp")),
        ("grad_vmap", "xla"),
    ],
)
def test_transformations(name, implementation, rng):
    arrays = draw(rng, (2, 3, 1, 2, 3, 2))
    ours = functools.partial(jaxops.linear_attention, implementation=implementation)

    def by_position(function):
        return lambda *xs: tuple(function(**dict(zip(arrays, xs, strict=True)), lengths=[3, 2]))

    check_transformation(name, *map(by_position, (ours, oracle)), *arrays.values())


@pytest.mark.slow
@fast_backends
def test_the_backward_pass_keeps_a_state_for_each_chunk():
    x, gate = (jax.ShapeDtypeStruct((1, 8192, 8, 128)[:rank], "float32") for rank in (4, 3))

    def loss(q, k, v, g, b):
        return jnp.square(jaxops.linear_attention(q, k, v, log_decay=g, beta=b).output).sum()

    assert temporaries(jax.grad(loss, range(5)), x, x, x, gate, gate) < 700 * 2**20


def test_a_donated_state_is_updated_in_place():
    def step(state, x):
        return jaxops.linear_attention(x, x, x, beta=0.5, initial_state=state)

    state, x = jnp.zeros((2, 4, 8, 128, 128)), jnp.ones((2, 4, 1, 8, 128))
    memory = jax.jit(step, donate_argnums=0).lower(state, x).compile().memory_analysis()
    assert memory.alias_size_in_bytes == state.nbytes
    assert memory.temp_size_in_bytes < state.nbytes / 8


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"query": np.ones((5, 4), "f")}, r"query must have shape \[..., T, K, H\]"),
        ({"key": np.ones((2, 6, 2, 4), "f")}, "key must have the query's"),
        ({"value": np.ones((2, 5, 3, 3), "f")}, "N a multiple of the key's 2 heads"),
        ({"value": np.ones((3, 5, 2, 3), "f")}, "batch axes of query, key and value"),
        ({"log_decay": np.zeros((5, 2, 4))}, "log_decay must broadcast.*all the axes"),
        ({"log_decay": 0.9, "lengths": [0, 1]}, "log_decay must be at most 0.*logarithm"),
        ({"beta": np.ones((2, 5, 2, 1))}, "beta must broadcast"),
        ({"initial_state": np.ones((2, 2, 3, 4))}, "initial_state must.*swap the last axes"),
        ({"lengths": [6, 0]}, "lengths must be between 0 and 5"),
        ({"segment_ids": [[0], [1]]}, "segment_ids must have shape"),
    ],
)
def test_bad_input(changes, message, rng):
    with pytest.raises(ValueError, match=message):
        jaxops.linear_attention(**draw(rng, (2, 5, 2, 2, 4, 3)) | changes)
