"""One op of each kind of derivative rule, under JAX's transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.ops.reductions.test_normalization import layer_norm, rms_norm
from tests.support import assert_close, check_transformation

WHERE = np.arange(7) != 2


def reductions(x):
    return (
        jaxops.max_with_index(x, axis=1),
        jaxops.min(x, axis=0),
        jaxops.vector_norm(x, axis=1),
        jaxops.vector_norm(x, axis=0, ord=3),
        jaxops.std(x, axis=1, where=WHERE),
        jaxops.var(x, axis=0, correction=1),
    )


def plain_reductions(x):
    return (
        (x.max(1), x.argmax(1)),
        x.min(0),
        jnp.linalg.norm(x, axis=1),
        jnp.linalg.norm(x, 3, axis=0),
        x[:, WHERE].std(1),
        x.var(0, ddof=1),
    )


def softmaxes(module, x):
    return (
        module.softmax(x, axis=1, where=WHERE),
        module.log_softmax(x, axis=0),
        module.logsumexp(x, axis=1),
    )


CASES = {
    "reductions": (reductions, plain_reductions, [(3, 7)]),
    "softmax": (lambda x: softmaxes(jaxops, x), lambda x: softmaxes(jax.nn, x), [(3, 7)]),
    "normalization": (
        lambda x, w, b: (jaxops.layer_norm(x, w, b, return_stats=True), jaxops.rms_norm(x, w)),
        lambda x, w, b: (layer_norm(x, w, b), rms_norm(x, w)),
        [(3, 7), (7,), (7,)],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "transformation", ["vmap_last", "jvp", "vmap_grad", "grad_vmap", "hessian", "scan_checkpoint"]
)
@pytest.mark.parametrize("case", CASES)
def test_transformation(rng, case, transformation):
    ours, oracle, shapes = CASES[case]
    arguments = [rng.standard_normal(shape, np.float32) for shape in shapes]
    check_transformation(transformation, ours, oracle, *arguments)


@pytest.mark.parametrize("transformation", ["vmap_grad", "jvp"])
def test_tuned_lowerings(rng, transformation):
    def ours(x):
        return (
            jaxops.max_with_index(x, axis=0),
            jaxops.vector_norm(x, axis=0),
            jaxops.var(x, axis=0),
        )

    def oracle(x):
        return (x.max(0), x.argmax(0)), jnp.linalg.norm(x, axis=0), x.var(0)

    check_transformation(transformation, ours, oracle, rng.standard_normal((4, 1030), np.float32))


def test_one_example_out_of_range_leaves_the_others_right():
    x = np.float32([1, 1e30])[:, None] * np.ones(4900, np.float32)
    assert_close(list(jax.vmap(jaxops.vector_norm)(x)), [70, 7e31])


def test_strict_promotion_settings_do_not_reach_inside(rng):
    x = jnp.asarray(rng.standard_normal((3, 7), np.float32))
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = jax.jit(jax.jacrev(lambda x: reductions(x)[1:]))(x)
    assert_close(actual, jax.jit(jax.jacrev(lambda x: plain_reductions(x)[1:]))(x))
