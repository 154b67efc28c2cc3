"""The properties of the compiled programs on which their speed rests."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import opaque
from jaxops.core.origin import Origin
from tests.programs import HELPERS
from tests.support import assert_close, temporaries


def scratch_share(function, *shapes, dtype=jnp.float32):
    """Returns a program's temporary memory as a share of its first argument's."""
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return memory.temp_size_in_bytes / (np.prod(shapes[0]) * np.dtype(dtype).itemsize)


@pytest.mark.parametrize(
    ("op", "shape", "axis"),
    [
        ("max_with_index", (4096, 4096), 0),
        ("max_with_index", (5000, 3001), 1),
        ("argmax", (64, 50257), 1),
        ("argmin", (7, 3001, 613), 1),
        ("vector_norm", (4096, 4096), 0),
    ],
)
def test_a_reduction_never_copies_its_input(op, shape, axis):
    assert scratch_share(lambda x: getattr(jaxops, op)(x, axis=axis), shape) < 0.25


def test_a_huge_argmax_needs_little_memory():
    x = np.zeros((8200, 4096), np.float32)
    x[8199, 7] = x[4100, 9] = x[8000, 9] = 1
    for axis in (0, 1):
        assert scratch_share(functools.partial(jaxops.argmax, axis=axis), x.shape) < 0.05
    assert jaxops.argmax(x, axis=0)[6:10].tolist() == [0, 8199, 0, 4100]
    assert jaxops.argmax(x, axis=1)[8198:].tolist() == [0, 7]


def test_layer_norm_gradient_has_no_large_intermediate():
    def gradients(x, dy, scale, bias):
        return jax.vjp(jaxops.layer_norm, x, scale, bias)[1](dy)

    assert scratch_share(gradients, (8192, 1024), (8192, 1024), (1024,), (1024,)) < 0.25


def test_code_for_other_devices_agrees_with_the_code_for_the_cpu(rng, monkeypatch):
    x = rng.integers(-9, 9, (19, 3, 83)).astype(np.float32)

    def ops(x):
        def smooth(x):
            names = ("softmax", "logsumexp", "layer_norm", "rms_norm", "vector_norm")
            return [getattr(jaxops, name)(x, axis=(0, 2)) for name in names]

        values, pull = jax.vjp(smooth, x)
        return values, pull([y + 1 for y in values]), jaxops.min_with_index(x, axis=(0, 2))

    expected = jax.jit(ops)(x)
    suited = opaque._Forms.suited
    monkeypatch.setattr(
        opaque._Forms, "suited", lambda forms, _, *rest: suited(forms, "other", *rest)
    )
    jax.clear_caches()
    assert_close(jax.jit(ops)(x), expected)
    jax.clear_caches()


@pytest.mark.parametrize(
    "distances",
    [
        lambda a, b: jaxops.vector_norm(a[:, None] - b, axis=-1),
        lambda a, b: jax.vmap(lambda p: jax.vmap(lambda q: jaxops.vector_norm(p - q))(b))(a),
        lambda a, b: jaxops.vector_norm(a[:, None] - b, axis=-1, ord=1),
        lambda a, b: jaxops.max(jnp.abs(a[:, None] - b), axis=-1),
        lambda a, b: jaxops.argmax(a[:, None] - b, axis=1),
        lambda a, b: jaxops.std(a[:, None] - b, axis=-1),
    ],
    ids=["norm", "mapped norm", "norm1", "max", "argmax", "std"],
)
def test_pairwise_differences_are_stored_no_more_than_by_jax_numpy(distances):
    a, b = (jax.ShapeDtypeStruct((n, 128), jnp.float32) for n in (20000, 1000))
    plain = temporaries(lambda a, b: jnp.std(a[:, None] - b, axis=-1), a, b)
    assert temporaries(distances, a, b) <= plain + 2**28  # The differences are 10 GiB.


@pytest.mark.parametrize("helper", HELPERS)
@pytest.mark.parametrize("op", ["vector_norm", "max", "count_nonzero"])
def test_nor_are_they_when_a_helper_hides_them(op, helper):
    reduce = HELPERS[helper](functools.partial(getattr(jaxops, op), axis=-1))
    plain = HELPERS[helper](functools.partial(getattr(jnp, op, jnp.linalg.norm), axis=-1))
    a, b = (jax.ShapeDtypeStruct((n, 128), jnp.float32) for n in (4000, 1000))
    used, usual = (temporaries(lambda a, b, f=f: f(a[:, None] - b), a, b) for f in (reduce, plain))
    assert used <= usual + 2**26  # The differences are 2 GiB.


@pytest.mark.parametrize("kind", ["logsumexp", "log_softmax"])
def test_a_loss_on_logits_makes_no_copy_that_the_formula_does_not(kind):
    def loss(module, h, w, labels):
        z = h @ w.T
        if kind == "log_softmax":
            return -jnp.take_along_axis(module.log_softmax(z), labels, -1).mean()
        return (module.logsumexp(z, axis=-1) - jnp.take_along_axis(z, labels, -1)[..., 0]).mean()

    shapes = [((4, 2048, 576), "float32"), ((49152, 576), "float32"), ((4, 2048, 1), "int32")]
    arguments = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    ours, plain = (
        temporaries(jax.grad(functools.partial(loss, module), (0, 1)), *arguments)
        for module in (jaxops, jax.nn)
    )
    assert ours <= 1.01 * plain


@pytest.mark.parametrize(
    ("before", "origin"),
    [
        (lambda x, w: x, Origin.STORED),
        (lambda x, w: x.reshape(-1, 32), Origin.STORED),
        (lambda x, w: x + x @ w, Origin.STORED),
        (lambda x, w: jnp.stack([x, -x]), Origin.STORED),
        (lambda x, w: jax.jit(lambda x: jnp.tanh(x @ w))(x), Origin.STORED),
        (lambda x, w: jax.nn.relu(x) * w[0], Origin.FUSED),
        (lambda x, w: x[:, None] - w, Origin.FUSED),
        (lambda x, w: jax.jit(lambda x: x[:, :2] @ x[:, :2].T)(x), Origin.PRODUCT),
        (lambda x, w: x[:, :1] @ x[:, :1].T, Origin.FUSED),
    ],
)
def test_the_origin_of_an_input(before, origin, monkeypatch):
    found, follow = [], opaque.origin_of
    monkeypatch.setattr(opaque, "origin_of", lambda *a: found.append(follow(*a)) or found[-1])
    x, w = jnp.ones((256, 64)), jnp.ones((64, 64))
    jax.jit(jax.value_and_grad(lambda x: jaxops.logsumexp(before(x, w)))).lower(x)
    assert set(found) == {origin}
