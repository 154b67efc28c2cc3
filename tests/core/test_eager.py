"""A call with no `jit` around it, or with `jit` disabled, still runs the CPU's kernels."""

import jax
import numpy as np
import pytest

import jaxops
from tests.support import assert_close


@pytest.mark.parametrize("disabled", [False, True])
def test_an_eager_call_and_its_gradient(disabled, rng):
    x = rng.normal(size=(2, 9, 1, 4)).astype(np.float32)

    def loss(x, implementation):
        attend = lambda x: jaxops.dot_product_attention(x, x, x, implementation=implementation)  # noqa: E731
        return (jax.vmap(attend)(x) ** 2).sum()

    with jax.disable_jit(disabled):
        actual = jax.value_and_grad(loss)(x, "llvm")
    assert_close(actual, jax.jit(jax.value_and_grad(loss), static_argnums=1)(x, "reference"))
