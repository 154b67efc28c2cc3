"""Score and mask functions inside the attention kernels, interpreted, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention import flex
from tests.ops.attention.flex import CASES, PADDED, check, draw

pallas = functools.partial(check, implementation="pallas")


def every_operation(table, score, b, h, q, k):
    x, flags = (q - k) / 37, jnp.arange(8) % 3 == 0
    steps = jnp.floor(x) - jnp.ceil(x / 2) + jnp.sign(x) + ((q ^ k) >> 5 & 1) + flags[k % 8]
    smooth = jnp.log1p(x * x) + jnp.expm1(-abs(x)) + jnp.sin(x) + jax.nn.sigmoid(x) * (x + 9) ** -2
    return jax.nn.gelu(score) + steps / 4 + smooth + table.T[-b - 1, 2] * jnp.isfinite(x)


@pytest.mark.smoke
@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *((name, "9.0") for name in CASES if not CASES[name].learnt and name != "documents"),
        pytest.param("documents", "9.0", marks=pytest.mark.every_jax),
        *((name, "8.0") for name in ("by head", "squashed, fixed")),
    ],
)
def test_results_and_gradients(name, capability, rng):
    with jaxops.interpret_kernels(capability):
        pallas(CASES[name], draw(rng, 140, 270, 64, "float16"))


def test_a_learnt_table_has_a_kernel_forward_and_xla_backward(rng):
    with jaxops.interpret_kernels("8.0"):
        check(CASES["relative"], draw(rng, 140, 270, 64, "float16"))


def test_every_operation(rng):
    with jaxops.interpret_kernels():
        pallas(flex.fixed(every_operation), draw(rng, 60, 100, 64, "float16"))


@pytest.mark.parametrize("name", PADDED)
def test_what_the_functions_hide_is_padding(name, rng):
    arrays = draw(rng, 40, 170, 64, "float16")
    with jaxops.interpret_kernels():
        pallas(PADDED[name], arrays, flex.with_nan_in_padding(*arrays))


def test_a_value_that_is_nan_shows_in_the_rows_that_see_it():
    x = jnp.ones((64, 1, 64), jnp.float16)
    constant = {"score_mod": lambda *_: 0.0, "mask_mod": lambda b, h, q, k: q >= k}
    with jaxops.interpret_kernels():
        out = jaxops.flex_attention(x, x, x.at[9].set(jnp.nan), **constant, implementation="pallas")
    assert (out[:9] == 1).all()
    assert jnp.isnan(out[9:]).all()


def test_a_huge_score_on_a_whole_row(rng):
    """The log-sum-exp is then too coarse for the backward pass."""
    case = flex.fixed(lambda table, score, b, h, q, k: jnp.where(q < 7, -1e9, score))
    with jaxops.interpret_kernels():
        pallas(case, draw(rng, 20, 70, 64, "float16"))


def test_mapped_over_the_table(rng):
    *arrays, table = draw(rng, 20, 70, 64, "float16")
    tables = np.stack([table, -table])
    attend = functools.partial(CASES["documents"].ours, *arrays, key_value_seq_lengths=70)
    with jaxops.interpret_kernels():
        actual = jax.vmap(functools.partial(attend, implementation="pallas"))(tables)
    flex.assert_close(actual, jax.vmap(attend)(tables), "float16")


@pytest.mark.parametrize(
    ("score", "queries", "choices", "reason"),
    [
        (flex.relative, 64, ["pallas", "xla"], "an array that score_mod closes over"),
        (lambda t, s, b, h, q, k: s + jnp.take(t[0], h), 64, ["xla"], "score_mod"),
        (lambda t, s, b, h, q, k: s * t[h].sum(), 64, ["xla"], "score_mod uses reduce_sum"),
        (flex.alibi, 1, ["xla"], "would copy the cache"),
    ],
)
@pytest.mark.usefixtures("no_cpu_kernels")
def test_what_cannot_be_lowered_goes_to_xla(score, queries, choices, reason, rng):
    function = functools.partial(flex.with_gradients, flex.Case(score).ours)
    with jaxops.interpret_kernels():
        explained = jaxops.explain(function, *draw(rng, queries, 128, 64, "float16"))
    assert [choice.implementation for choice in explained] == choices
    assert reason in explained[-1].passed_over["pallas"]


def test_an_array_that_is_indexed_in_steps(rng):
    arrays = draw(rng, 20, 70, 64, "float16")
    in_steps = flex.fixed(lambda t, score, b, h, q, k: score + t[h][1::2][k] + t[:, q % 9][2])
    at_once = flex.fixed(lambda t, s, b, h, q, k: s + t[h, 1 + 2 * k.clip(max=3)] + t[2, q % 9])
    with jaxops.interpret_kernels():
        actual = in_steps.ours(*arrays, implementation="pallas")
    flex.assert_close(actual, at_once.ours(*arrays), "float16")
