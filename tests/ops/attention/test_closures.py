"""A score function is compiled for what it computes now, and nothing of its closure is kept."""

import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.numerics import mods
from tests.support import assert_close, quick_jit

X = np.random.default_rng(0).normal(size=(5, 1, 4)).astype("f")


def ours(score_mod, query, **options):
    return jnp.sin(jaxops.flex_attention(query, X, X, score_mod=score_mod, **options)).sum()


def dense(score_mod, query):
    logits = jnp.vectorize(score_mod)(query[:, 0] @ X[:, 0].T / 2, 0, 0, *jnp.indices((5, 5)))
    return jnp.sin(jax.nn.softmax(logits) @ X[:, 0]).sum()


class Sloped:
    """The identity, whose derivative is an attribute."""

    def __init__(self, slope):
        self.slope = slope

    def forward(self, score, *_):
        function = jax.custom_jvp(lambda x: x)
        function.defjvps(lambda t, *_: self.slope * t)
        return function(score)

    def reverse(self, score, b, h, q, k):
        function = jax.custom_vjp(lambda x, k: x)
        function.defvjp(lambda x, k: (x, k), lambda k, c: (self.slope * c * k, None))
        return function(score, k)

    def second(self, score, *_):
        function = jax.custom_jvp(lambda x: x * x / 2)
        function.defjvps(lambda t, _, x: self.forward(x) * t)
        return function(score)


@pytest.mark.parametrize(("method", "kind"), [("forward", float), ("reverse", jnp.float32)])
def test_a_rule_that_reads_an_attribute_sees_its_new_value(method, kind):
    owner = Sloped(None)
    for slope in (1, 3):
        owner.slope, score_mod = kind(slope), getattr(owner, method)
        expected = quick_jit(jax.grad(functools.partial(dense, score_mod)))(X)
        assert_close(jax.grad(ours, 1)(score_mod, X), expected)


def test_so_does_a_rule_of_the_second_order():
    owner = Sloped(3.0)
    first = mods.trace(owner.second, np.float32)[0]
    owner.slope = 5.0
    second = mods.trace(owner.second, np.float32)[0]
    assert first != second
    assert second == mods.trace(Sloped(5.0).second, np.float32)[0]
    curvatures = [jax.grad(jax.grad(functools.partial(f, ())))(2.0) for f in (first, second)]
    assert curvatures == [3, 5]


def test_a_rule_that_fails_is_no_bar_to_a_forward_pass():
    mod = mods.trace(Sloped(None).forward, np.float32)[0]
    assert mod((), np.float32(2)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("activation", [jax.nn.softplus, jax.nn.relu])
def test_a_new_closure_is_neither_compiled_again_nor_kept(activation, caplog):
    def closure(table):
        return lambda score, b, h, q, k: activation(score * table[k])

    for step in range(2):
        table = jnp.array(np.linspace(step, 2, 5, dtype="f"))
        caplog.clear()
        with jax.log_compiles():
            actual = ours(closure(table), X)
        assert_close(actual, dense(closure(np.array(table) * jnp.ones(5)), X))
        table = weakref.ref(table)
        gc.collect()
        assert table() is None
    assert "Compiling" not in caplog.text
    with jax.checking_leaks():
        jax.jit(jax.grad(lambda table: ours(closure(table), X))).lower(np.ones(5, "f"))


def test_a_constant_expression_moves_no_data():
    def alibi(score, b, h, q, k):
        return score - jnp.log(2) * (q - k)

    query = jnp.asarray(X)
    with jax.transfer_guard("disallow"):
        actual = quick_jit(functools.partial(ours, alibi))(query)
    assert_close(actual, dense(alibi, X))
