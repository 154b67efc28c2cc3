"""`merge_attention` against attention over all keys at once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.attention import oracle
from tests.support import check_transformation

CAUSAL = {"is_causal": True, "return_residual": True}


def in_parts(query, key, value, sinks):
    """The first query sees nothing in the later parts."""
    return jaxops.merge_attention(
        *(
            jaxops.dot_product_attention(
                query, key[a:b], value[a:b], query_offset=-a, sinks=None if a else sinks, **CAUSAL
            )
            for a, b in ((0, 2), (2, 3), (3, 7))
        )
    )


@pytest.mark.parametrize("name", ["jit", "grad", pytest.param("hessian", marks=pytest.mark.slow)])
def test_parts_merge_to_the_whole(name, rng):
    arrays = [rng.normal(size=x).astype("f") for x in [(7, 2, 4)] * 3 + [(2,)]]
    whole = functools.partial(oracle.attention, **CAUSAL)
    check_transformation(name, in_parts, lambda *xs: whole(*xs[:3], None, xs[3]), *arrays)


def test_parts_that_saw_nothing_and_huge_residuals():
    outputs = jnp.array([[[np.nan], [1], [2]], [[np.nan], [np.nan], [4]]], jnp.bfloat16)
    residuals = jnp.array([[-np.inf, 5, 1e30], [-np.inf, -np.inf, 1e30]])

    def merge(outputs, residuals):
        return jaxops.merge_attention(*zip(outputs, residuals, strict=True))

    merged, pull = jax.vjp(merge, outputs, residuals)
    assert (merged.output.dtype, merged.residual.dtype) == (jnp.bfloat16, jnp.float32)
    assert merged.output.ravel().tolist() == [0, 1, 3]
    np.testing.assert_array_equal(merged.residual, np.float32([-np.inf, 5, 1e30]))
    assert all(jnp.isfinite(x).all() for x in pull(jax.tree.map(jnp.ones_like, merged)))


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([], "at least one pair"),
        ([np.ones((2, 3))], r"results\[0\] must be a pair"),
        ([(np.ones((2, 3)), np.ones(3))], r"results\[0\] must be an output"),
        ([(np.ones((n, 3)), np.ones(n)) for n in (1, 2)], "outputs of one shape"),
    ],
)
def test_errors(results, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.merge_attention(*results)
