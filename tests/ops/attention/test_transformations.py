"""Every implementation under every transformation, against the oracle under the same one."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention.canonical import _ATTENTION
from tests.backends import on_each
from tests.ops.attention import oracle
from tests.ops.attention.cases import make_case
from tests.support import TRANSFORMATIONS, assert_close, check_transformation


def busy_case(t=5, s=7, dtype=np.float64):
    """Uses every differentiable argument, and has a query that sees nothing."""
    options = {
        "is_causal": True,
        "query_offset": np.array([2, 0]),
        "key_start": np.array([[0], [1]]),
    }
    options |= {"bias": (2, t, s), "sinks": True, "logits_soft_cap": 3.0, "return_residual": True}
    return make_case((2,), t, s, 2, 1, 4, dtype, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@on_each(_ATTENTION)
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_transformation(transformation, implementation):
    case = busy_case(dtype=np.float32 if implementation == "llvm" else np.float64)
    check_transformation(
        transformation, case.ours(implementation), case.oracle, *case.arrays.values()
    )


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("transformation", ["jvp", "grad_grad"])
def test_derivatives_across_tiles(transformation):
    case = make_case((), 701, 701, 4, 2, 2, np.float64, local_window_size=(600, 3))
    check_transformation(transformation, case.ours("xla"), case.oracle, *case.arrays.values())


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("transform", [jax.hessian, jax.jacfwd, jax.jacrev])
def test_over_the_query_alone(transform):
    case = make_case((), 3, 3, 1, 1, 2, np.float64, is_causal=True)
    query, *rest = case.arrays.values()
    assert_close(*(jax.jit(transform(f))(query, *rest) for f in (case.ours(None), case.oracle)))


@on_each(_ATTENTION, reference=False)
def test_vmap_over_lengths_and_offsets():
    q, k, v = make_case((), 40, 300, 2, 2, 4, np.float32).arrays.values()
    lengths, offsets = np.array([300, 0, 170]), np.array([260, 3, 150])

    def call(attention, length, offset):
        return attention(q, k, v, key_value_seq_lengths=length, query_offset=offset, is_causal=True)

    actual = jax.vmap(lambda *a: call(jaxops.dot_product_attention, *a))(lengths, offsets)
    expected = [
        call(lambda *a, **k: oracle.attention(*a, **k, xp=np), *a)
        for a in zip(lengths, offsets, strict=True)
    ]
    assert_close(actual, np.stack(expected))


@on_each(_ATTENTION, reference=False)
def test_gradient_of_a_traced_scale_ignores_padding():
    q, k, v = make_case((), 4, 4, 1, 1, 3, np.float32).arrays.values()

    def loss(attention, q, scale):
        return attention(q, k, v, scale=scale, query_seq_lengths=3).sum()

    spoiled = jnp.asarray(q).at[3].set(jnp.nan)
    actual = jax.grad(loss, 2)(jaxops.dot_product_attention, spoiled, 0.7)
    with jax.enable_x64(True):
        assert_close(actual, jax.grad(loss, 2)(oracle.attention, q, 0.7))


def test_forward_mode_ignores_padding():
    q, k, v = map(jnp.asarray, make_case((), 4, 4, 1, 1, 3, np.float32).arrays.values())

    def second_order(*arrays):
        def loss(*arrays):
            options = {"query_seq_lengths": 3, "key_value_seq_lengths": 3}
            return jnp.sin(jaxops.dot_product_attention(*arrays, **options)).sum()

        return jax.jvp(jax.value_and_grad(loss, (0, 1, 2)), arrays, arrays)

    run = jax.jit(second_order)
    chex.assert_trees_all_equal(run(*(x.at[3].set(jnp.nan) for x in (q, k, v))), run(q, k, v))


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_causal(self):
        case = make_case((2,), 6, 6, 2, 1, 4, np.float32, is_causal=True)
        arrays = case.arrays.values()
        expected = oracle.attention(*arrays, is_causal=True, xp=np)
        assert_close(self.variant(case.ours(None))(*arrays), expected)


@on_each(_ATTENTION, reference=False)
def test_without_jit_and_under_strict_promotion():
    case = busy_case()
    arrays = [x.astype(np.float32) for x in case.arrays.values()]
    expected = oracle.attention(*arrays, **case.options, xp=np)
    with jax.disable_jit(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        actual = case.ours(None)(*arrays)
    assert_close(actual, expected)
