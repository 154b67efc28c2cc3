import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.nn import sigmoid

import jaxops
from jaxops import GRUWeights, LSTMWeights
from tests.backends import on
from tests.golden import activations, assert_matches, golden_cases, widened, with_gradients
from tests.support import assert_close, check_transformation


def problem(rng, kind, batch=(2,), steps=4):
    """Returns x, weights and a state, for inputs of size 2 and states of size 3."""

    def draw(*shape):
        return rng.normal(size=shape).astype(np.float32) / 2

    x, h = draw(*batch, steps, 2), draw(*batch, 3)
    if kind == "lstm":
        return x, LSTMWeights(draw(2, 12), draw(3, 12), draw(12), draw(9)), (h, draw(*batch, 3))
    extra = draw(3) if kind == "torch" else None
    return x, GRUWeights(draw(2, 9), draw(3, 9), draw(9), extra, kind), h


def layer(x, weights, state, **options):
    function = jaxops.lstm if isinstance(weights, LSTMWeights) else jaxops.gru
    return tuple(function(x, weights, initial_state=state, **options))


def oracle_step(w, state, x):
    if isinstance(w, LSTMWeights):
        (h, c), (pi, pf, po) = state, jnp.split(w.peephole, 3)
        zc, zi, zf, zo = jnp.split(x @ w.weight_x + h @ w.weight_h + w.bias, 4, -1)
        c = jnp.tanh(zc) * sigmoid(zi + pi * c) + c * sigmoid(zf + pf * c)
        return jnp.tanh(c) * sigmoid(zo + po * c), c
    (zu, zr, zs), (wu, wr, ws) = (
        jnp.split(x @ w.weight_x + w.bias, 3, -1),
        jnp.hsplit(w.weight_h, 3),
    )
    u, r = sigmoid(zu + state @ wu), sigmoid(zr + state @ wr)
    product = r * (state @ ws + w.candidate_bias) if w.convention == "torch" else (r * state) @ ws
    keep = 1 - u if w.convention == "paddle" else u
    return keep * state + (1 - keep) * jnp.tanh(zs + product)


def oracle(x, weights, state, lengths=None, reverse=False):
    def step(state, t):
        live = True if lengths is None else (t < lengths)[..., None]
        new = oracle_step(weights, state, jnp.asarray(x)[..., t, :])
        hidden = jnp.where(live, jax.tree.leaves(new)[0], 0)
        return jax.tree.map(functools.partial(jnp.where, live), new, state), hidden

    state, hidden = jax.lax.scan(step, state, jnp.arange(x.shape[-2]), reverse=reverse)
    return jnp.moveaxis(hidden, 0, -2), state


def check_golden(case, forward, names, tolerance=None):
    """Checks the hidden states and gradients; returns all that `forward` does.

    Paddle's `d_xw` is checked through the gradients of both its factors.
    """
    arrays, expected = widened({name: case[name] for name in names if name in case}), dict(case)
    if "d_xw" in case:
        expected["d_x"] = case["d_xw"] @ case["weight_x"].T
        expected["d_weight_x"] = np.einsum("btm,btg->mg", case["x"], case["d_xw"])
    cotangent = case.get("d_hidden", case["hidden"])
    (hidden, state), gradients = with_gradients(forward, arrays, cotangent)
    assert_matches(hidden, case["hidden"], tolerance)
    if "hidden_f32" in case:
        assert_matches(hidden, case["hidden_f32"], max(tolerance or 0, 2e-5))
    if "d_hidden" in case:
        for name, gradient in gradients.items():
            assert_matches(gradient, expected[f"d_{name}"])
    return state


@golden_cases("paddle_lstm")
def test_golden_paddle_lstm(case, x64):
    def forward(a):
        arrays = a["weight_x"], a["weight_h"], a["bias"], a.get("peephole")
        weights = LSTMWeights.from_paddle(*arrays, **activations(case))
        state = (a["h0"], a["c0"]) if "h0" in a else None
        return layer(a["x"], weights, state, lengths=case["lengths"], reverse=case["reverse"])

    # Upstream's outputs, unlike its gradients, come from a clipped tanh.
    tolerance = 1e-4 if case["name"] == "saturated" else 1e-5
    names = ["x", "weight_x", "weight_h", "bias", "peephole", "h0", "c0"]
    _, c_last = check_golden(case, forward, names, tolerance)
    last = np.zeros_like(case["lengths"]) if case["reverse"] else case["lengths"] - 1
    assert_matches(c_last, case["cell"][np.arange(len(last)), last], tolerance)


@golden_cases("paddle_gru")
def test_golden_paddle_gru(case, x64):
    def forward(a):
        packed = jnp.append(a["weight_ur"], a["weight_s"]).reshape(case["weight_h_packed"].shape)
        weights = GRUWeights.from_paddle(
            a["weight_x"], packed, a["bias"], origin_mode=case["origin_mode"], **activations(case)
        )
        return layer(a["x"], weights, a.get("h0"), lengths=case["lengths"], reverse=case["reverse"])

    assert (np.append(case["weight_ur"], case["weight_s"]) == case["weight_h_packed"].ravel()).all()
    check_golden(case, forward, ["x", "weight_x", "weight_ur", "weight_s", "bias", "h0"])


def check_golden_torch(case, cls):
    def direction(a, i):
        names = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
        weights = cls.from_torch(*(a[name + "_reverse" * i] for name in names))
        state = (a["h0"][i], a["c0"][i]) if "c0" in a else a["h0"][i] if "h0" in a else None
        return layer(a["x"], weights, state, lengths=case["lengths"], reverse=bool(i))

    def forward(a):
        hidden, states = zip(*(direction(a, i) for i in range(len(case["h_last"]))), strict=True)
        return jnp.concatenate(hidden, -1), jax.tree.map(lambda *xs: jnp.stack(xs), *states)

    names = [name[2:] for name in case if name.startswith("d_") and name != "d_hidden"]
    state = jax.tree.leaves(check_golden(case, forward, names))
    for actual, name in zip(state, ("h_last", "c_last"), strict=False):
        assert_matches(actual, case[name])


@golden_cases("torch_lstm")
def test_golden_torch_lstm(case, x64):
    check_golden_torch(case, LSTMWeights)


@golden_cases("torch_gru")
def test_golden_torch_gru(case, x64):
    check_golden_torch(case, GRUWeights)


@pytest.mark.parametrize(("kind", "reverse"), [("lstm", True), ("torch", False), ("paddle", None)])
@on("llvm", "xla")
def test_batches_with_nan_padding(rng, kind, reverse):
    x, *others = problem(rng, kind, batch=(3, 3))
    lengths = None if reverse is None else np.array([[4, 0, 1], [2, 3, 4], [1, 1, 3]], np.uint8)
    real = True if lengths is None else (np.arange(4) < lengths[..., None])[..., None]

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(f, x):
        out, pull = jax.vjp(
            functools.partial(f, lengths=lengths, reverse=bool(reverse)), x, *others
        )
        return out, pull((jnp.where(real, out[0], jnp.nan), out[1]))

    assert_close(both_passes(layer, np.where(real, x, np.nan)), both_passes(oracle, x))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("lstm", "vmap_grad"), ("lstm", "jvp"), ("torch", "vmap"), ("paddle_origin", "grad")],
)
@on("llvm")
def test_transformations(rng, kind, name):
    functions = (functools.partial(f, lengths=np.array([4, 2])) for f in (layer, oracle))
    check_transformation(name, *functions, *problem(rng, kind))


@pytest.mark.slow
@on("xla", "reference")
@pytest.mark.parametrize("kind", ["lstm", "torch", "paddle", "paddle_origin"])
def test_the_other_forms(rng, kind):
    options = {"lengths": np.array([5, 2]), "reverse": True}
    functions = (functools.partial(f, **options) for f in (layer, oracle))
    check_transformation("grad", *functions, *problem(rng, kind, steps=5))


@pytest.mark.parametrize("cls", [LSTMWeights, GRUWeights])
def test_a_wide_state_stays_wide_from_call_to_call(rng, cls):
    weights = cls.init(jax.random.key(0), 2, 3, dtype=jnp.bfloat16)
    x, h = rng.normal(size=(50, 2)).astype(jnp.bfloat16), jnp.zeros(3)
    first = (h, h) if cls is LSTMWeights else h
    state, hidden = jax.lax.scan(lambda s, x: layer(x[None], weights, s)[::-1], first, x)
    assert hidden.dtype == jnp.bfloat16
    assert_close(state, layer(x, weights, first)[1], np.float32)


@on("llvm", "xla")
def test_traced_lengths_are_clamped(rng):
    x, weights, state = problem(rng, "lstm", batch=())
    lengths = np.array([-3, 2, 99])
    actual = jax.vmap(lambda n: layer(x, weights, state, lengths=n))(lengths)
    assert_close(actual, jax.vmap(lambda n: oracle(x, weights, state, n))(lengths.clip(0, 4)))


@pytest.mark.parametrize(("batch", "steps"), [((2,), 0), ((0,), 3)])
def test_empty_axes(rng, batch, steps):
    x, weights, state = problem(rng, "lstm", batch, steps)
    assert_close(layer(x, weights, state), (np.zeros((*batch, steps, 3)), state))


def test_half_precision_carries_a_wide_state():
    # Each step adds 1 to the cell, which bfloat16 could not do beyond 256.
    zeros, acts = jnp.zeros((1, 4), jnp.bfloat16), ["identity"] * 3
    weights = LSTMWeights(zeros, zeros, zeros[0] + 1, None, *acts)
    hidden, (_, c) = jaxops.lstm(jnp.ones((512, 1), jnp.bfloat16), weights)
    assert hidden.dtype == c.dtype == jnp.bfloat16
    assert c.item() == 512


def test_inference_keeps_nothing_for_a_backward_pass(rng):
    x, weights, state = problem(rng, "lstm", batch=(64,), steps=8192)
    memory = jax.jit(layer).lower(x, weights, state).compile().memory_analysis()
    assert memory.temp_size_in_bytes < memory.output_size_in_bytes


@pytest.mark.parametrize("cls", [LSTMWeights, GRUWeights])
def test_init(cls):
    keys = jax.random.split(jax.random.key(0))
    stacked = jax.jit(jax.vmap(lambda key: cls.init(key, 7, 16, dtype=jnp.float16)))(keys)
    assert stacked.weight_x.shape[:2] == (2, 7)
    assert {x.dtype.name for x in jax.tree.leaves(stacked)} == {"float16"}
    assert 0.24 < np.abs(stacked.weight_h).max() <= 0.25


@pytest.mark.parametrize("kind", ["lstm", "paddle"])
@pytest.mark.parametrize(
    ("fields", "options", "error", "message"),
    [
        ({"weight_h": np.ones((3, 5))}, {}, ValueError, r"weight_h must have shape \[D, .D\]"),
        ({"weight_x": np.ones((2, 5))}, {}, ValueError, r"weight_x must have shape \[M, .D\]"),
        ({"bias": np.ones(5)}, {}, ValueError, "bias must have shape"),
        ({"act_gate": "exp"}, {}, ValueError, "act_gate must be one of 'sigmoid', .* got 'exp'"),
        ({"act_cand": "gelu"}, {}, ValueError, "act_cand must be one of"),
        ({}, {"x": np.ones((2, 4, 5))}, ValueError, r"x must have shape \[..., T, 2\]"),
        ({}, {"x": np.ones((2, 4, 2), int)}, TypeError, "x must have a floating-point type"),
        ({}, {"lengths": [5, 1]}, ValueError, "lengths must be between 0 and 4"),
        ({}, {"lengths": [1, 1, 1]}, ValueError, "lengths must broadcast"),
        ({}, {"state": (np.ones(5), np.ones(5))}, ValueError, "initial_state must broadcast"),
    ],
)
def test_bad_arguments(rng, kind, fields, options, error, message):
    x, weights, state = problem(rng, kind)
    arguments = {"x": x, "weights": dataclasses.replace(weights, **fields), "state": state}
    with pytest.raises(error, match=message):
        layer(**arguments | options)


def test_weights_cannot_be_run_the_wrong_way(rng):
    x, weights, h = problem(rng, "torch")
    with pytest.raises(TypeError, match="weights must be LSTMWeights, got GRUWeights"):
        jaxops.lstm(x, weights)
    with pytest.raises(ValueError, match="has no candidate_bias"):
        jaxops.gru(x, dataclasses.replace(weights, convention="paddle"))
    with pytest.raises(ValueError, match=r"weight_hh must have shape \[4D, D\] = \(12, 3\)"):
        LSTMWeights.from_torch(np.ones((9, 2)), np.ones((9, 3)))
    with pytest.raises(TypeError, match="must be a pair"):
        jaxops.lstm(x, problem(rng, "lstm")[1], initial_state=h)


@pytest.mark.torch
@pytest.mark.parametrize("name", ["LSTM", "GRU"])
@pytest.mark.parametrize(("dtype", "bias"), [("float32", False), ("float64", True)])
def test_a_live_torch_module(name, dtype, bias):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, dtype)
    module = getattr(torch.nn, name)(2, 3, bias=bias, batch_first=True, dtype=dtype)
    weights = getattr(jaxops, f"{name}Weights").from_torch(*module.parameters())
    x = torch.randn(2, 4, 2, dtype=dtype)
    expected = module(x)[0]
    for parameter in module.parameters():
        torch.nn.init.zeros_(parameter)  # The loaded weights are copies.
    tolerance = 100 * torch.finfo(dtype).eps
    torch.testing.assert_close(layer(x, weights, None)[0], expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_that_no_sequence_has(reverse, rng):
    x, weights, state = problem(rng, "lstm", (3,), steps=201)
    lengths = np.array([[50, 0, 3], [9, 26, 1]])
    functions = [functools.partial(f, x, weights, state, reverse=reverse) for f in (layer, oracle)]
    actual, expected = (jax.vmap(lambda n, f=f: f(lengths=n))(lengths) for f in functions)
    assert_close(actual, expected)
