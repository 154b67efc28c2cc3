"""The paged kernel, interpreted, against the float64 oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.pallas.paged_cases import CASES
from tests.support import assert_close

pallas = functools.partial(jaxops.paged_attention, implementation="pallas")


@pytest.mark.smoke
@pytest.mark.every_jax
@pytest.mark.parametrize("name", CASES)
def test_results(name, rng):
    case = CASES[name]
    arguments, keywords, expected = case.draw(rng)
    attend = functools.partial(pallas, return_residual=True, **case.options)
    with jaxops.interpret_kernels():
        assert_close(jax.jit(attend)(*arguments, **keywords), expected, case.dtype)


@pytest.mark.parametrize("factor", [1e-6, 300.0])
def test_float16_weights_survive_any_scale_of_the_values(factor, rng):
    """The results fit float16. The weights times 1e-6 / 30 would not."""
    arguments, keywords, (expected, _) = CASES["int8_float16"].draw(rng)
    keywords["value_scale"] *= factor
    with jaxops.interpret_kernels():
        actual = np.asarray(pallas(*arguments, **keywords), float)
    np.testing.assert_allclose(actual, expected * factor, rtol=0, atol=max(4e-3 * factor, 2**-24))


def test_mapped_with_a_traced_scale_and_differentiated(rng):
    (query, *cache), _, _ = CASES["small_pages"].draw(rng)

    def loss(implementation, query, scale, *cache):
        out = jaxops.paged_attention(query, *cache, scale=scale, implementation=implementation)
        return jnp.sin(out.astype(jnp.float32)).sum(), out

    def run(implementation):
        both = jax.grad(functools.partial(loss, implementation), has_aux=True)
        mapped = jax.vmap(both, (0, 0, *[None] * len(cache)))
        return jax.jit(mapped)(np.stack([query, -query]), np.float32([0.1, 0.2]), *cache)

    with jaxops.interpret_kernels():
        assert_close(run("pallas"), run("reference"))


@pytest.mark.parametrize(
    ("query", "pool", "size", "reason"),
    [
        ("float32", "float32", 64, "the query is float32"),
        ("bfloat16", "float16", 64, "not float16"),
        ("float16", "float16", 40, "steps of 16"),
    ],
)
@pytest.mark.usefixtures("no_cpu_kernels")
def test_other_calls_go_to_xla(query, pool, size, reason):
    query, pool = jnp.ones((1, 1, 1, size), query), jnp.ones((2, 16, 1, size), pool)
    with jaxops.interpret_kernels():
        (choice,) = jaxops.explain(jaxops.paged_attention, query, pool, pool, [[1]], [9])
    assert choice.implementation == "xla"
    assert reason in choice.passed_over["pallas"]
