"""The recurrent kernels at sizes that cross strips, tiles, groups and chunks."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import cpu
from jaxops.llvm.codegen import formulas
from jaxops.ops.recurrent.layers import run_layer
from tests.llvm.kernels import BARE, PLANS, elementwise, own_and_bare
from tests.support import assert_close


def problem(rng, kind, batch, steps, inputs, size):
    """Returns x, the weights, the state and the projection."""

    def draw(*shape):
        return (rng.normal(size=shape) / shape[0] ** 0.5).astype("f")

    x, narrow = rng.normal(size=(batch, steps, inputs)).astype("f"), size // 2
    if kind in ("lstm", "projected"):
        hidden = size if kind == "lstm" else narrow
        shapes = (inputs, 4 * size), (hidden, 4 * size), (4 * size,), (3 * size,)
        weights = jaxops.LSTMWeights(*(draw(*shape) for shape in shapes))
        state = draw(batch, hidden), draw(batch, size)
        return x, weights, state, None if kind == "lstm" else draw(size, narrow)
    arrays = draw(inputs, 3 * size), draw(size, 3 * size), draw(3 * size)
    extra, activation = (draw(size), "tanh") if kind == "torch" else (None, "relu")
    weights = jaxops.GRUWeights(*arrays, extra, kind, act_cand=activation)
    return x, weights, (draw(batch, size),), None


def both_passes(implementation, reverse, lengths, *operands):
    def layer(x, weights, state, projection):
        options = {"reverse": reverse, "implementation": implementation}
        return run_layer(x, weights, lengths, state, projection, **options)

    out, pull = jax.vjp(layer, *operands)
    return out, pull(jax.tree.map(jnp.cos, out))


@pytest.mark.parametrize(
    ("kind", "sizes", "plan", "cores"),
    [
        ("lstm", (1, 101, 9, 203), {"checked": False}, 2),
        ("torch", (103, 3, 300, 27), PLANS["avx512"], 2),
        pytest.param("projected", (11, 14, 5, 131), PLANS["neon"], 8, marks=pytest.mark.slow),
        pytest.param("paddle", (5, 30, 1, 270), BARE, 8, marks=pytest.mark.slow),
    ],
)
def test_both_passes(kind, sizes, plan, cores, rng, monkeypatch):
    monkeypatch.setattr(cpu, "cores", lambda: cores)  # Some members then start late, or never.
    operands, lengths = problem(rng, kind, *sizes), rng.integers(sizes[1] + 1, size=sizes[0])
    lengths[0] = sizes[1] - 1
    ours, expected = (
        jax.jit(functools.partial(both_passes, name, kind != "torch"))
        for name in ("llvm", "reference")
    )
    with cpu.override_cpu(**plan):
        compiled = ours.lower(lengths, *operands).compile()
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: jax.device_get(compiled(lengths, *operands)), range(8))
    assert_close(first, expected(lengths, *operands))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


def test_vmap_makes_one_batch(rng):
    x, weights, *_ = problem(rng, "torch", 6, 9, 3, 4)
    mapped = jax.jit(jax.vmap(jaxops.gru, (0, None)))
    assert "stablehlo.while" not in mapped.lower(x, weights).as_text()
    assert_close(mapped(x, weights), jaxops.gru(x, weights, implementation="reference"))


@own_and_bare
def test_activations_keep_their_digits(plan):
    x = np.geomspace(1e-30, 80, 20_000).tolist() + np.linspace(0.01, 12, 200_000).tolist()
    x = np.float32([*x, *np.negative(x), np.nan, np.inf, -np.inf])
    exact = {jnp.tanh: np.tanh(x.astype(float)), jax.nn.sigmoid: 1 / (1 + np.exp(-x.astype(float)))}
    for function, expected in exact.items():
        actual = elementwise(functools.partial(formulas.apply, function), x, plan=plan)
        np.testing.assert_allclose(actual, expected, rtol=5e-7)
        assert actual[-2:].tolist() == expected[-2:].tolist()
