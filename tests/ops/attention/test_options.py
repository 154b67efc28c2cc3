"""An infinite sink, and masks whose axes are easy to mistake."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention import oracle
from tests.support import assert_close, quick_jit


@pytest.mark.parametrize("implementation", [None, "xla", "reference"])
def test_an_infinite_sink_takes_all_the_weight(implementation, rng):
    x, sinks = rng.normal(size=(20, 2, 4)).astype("f"), np.float32([np.inf, 0.5])

    def results(attend, x, sinks):
        out, pull, lse = jax.vjp(lambda x, s: attend(x, x, x, sinks=s), x, sinks, has_aux=True)
        return out, pull(jnp.cos(x)), lse

    ours = functools.partial(
        jaxops.dot_product_attention, return_residual=True, implementation=implementation
    )
    *actual, lse = quick_jit(functools.partial(results, ours))(x, sinks)
    formula = functools.partial(oracle.attention, return_residual=True)
    with jax.enable_x64(True):
        wide = x.astype(float), sinks.clip(max=1e4).astype(float)
        *expected, _ = quick_jit(functools.partial(results, formula))(*wide)
    assert_close(actual, expected)
    assert (lse[:, 0] == np.inf).all()


def test_a_part_with_an_infinite_sink_outweighs_the_others():
    out, lse = jaxops.merge_attention((np.zeros(1), np.array(np.inf)), (np.ones(1), np.array(9.0)))
    assert (out.item(), lse.item()) == (0, np.inf)


def attend(queries, **options):
    key = np.ones((2, 5, 3, 4), "f")
    jax.eval_shape(lambda: jaxops.dot_product_attention(key[:, :queries], key, key, **options))


@pytest.mark.parametrize(("name", "dtype"), [("mask", bool), ("bias", float)])
@pytest.mark.parametrize(("shape", "index"), [((2, 5), ":, None, None, :"), ((2, 4, 5), ":, None")])
def test_the_error_for_one_row_a_sequence_gives_the_index(shape, index, name, dtype):
    with pytest.raises(ValueError, match=rf"pass {name}\[{index}\]"):
        attend(4, **{name: np.ones(shape, dtype)})


def test_an_ambiguous_mask_warns_with_both_spellings():
    mask = np.ones((2, 5), bool)
    with pytest.warns(UserWarning, match=r"mask\[:, None, None, :\].*mask\[None, None\]") as seen:
        attend(2, mask=mask)
    assert seen[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        for clear in (mask[:, None, None, :], mask[None, None], mask[:1]):
            attend(2, mask=clear)
