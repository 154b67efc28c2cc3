"""The losses' definition, and inputs for them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support import as_float64, assert_close

OPTIONS = {"label_smoothing": 0.2, "z_loss": 0.01, "logits_soft_cap": 3.0}


def by_definition(z, labels, label_smoothing=0.0, z_loss=0.0, logits_soft_cap=None):
    z = jnp.where(labels[..., None] >= 0, z, 0)
    if logits_soft_cap is not None:
        z = jnp.where(jnp.isneginf(z), z, logits_soft_cap * jnp.tanh(z / logits_soft_cap))
    lse = jax.nn.logsumexp(z, -1)
    loss = (
        lse - (1 - label_smoothing) * jnp.take_along_axis(z, labels[..., None].clip(0), -1)[..., 0]
    )
    loss -= label_smoothing * z.mean(-1) if label_smoothing else 0
    return jnp.where(labels >= 0, loss + z_loss * lse**2, 0)


def linear_by_definition(x, weight, labels, bias=0, **options):
    return by_definition(
        jnp.where(labels[..., None] >= 0, x, 0) @ weight.T + bias, labels, **options
    )


def draw(rng, shape, classes, dtype="float32", ignored=0.3):
    """Returns rows of `shape`, with NaN in those that are ignored, and their labels."""
    x, labels = rng.normal(size=shape), rng.integers(classes, size=shape[:-1])
    labels = np.where(rng.random(labels.shape) < ignored, -100, labels).astype(np.int32)
    return np.where(labels[..., None] >= 0, x, np.nan).astype(jnp.dtype(dtype)), labels


def with_gradients(function):
    def both(*arrays):
        losses, pull = jax.vjp(function, *arrays)
        weights = 1 + jnp.cos(jnp.arange(losses.size)).reshape(losses.shape) / 2
        return losses, pull(weights.astype(losses.dtype))

    return jax.jit(both)


def check(function, definition, *arrays):
    """Compares the losses and their gradients. The losses are float32 for narrower inputs too."""
    actual = with_gradients(function)(*arrays)
    with jax.enable_x64(True):
        assert_close(actual, with_gradients(definition)(*map(as_float64, arrays)))
    assert [x.dtype for x in actual[1]] == [x.dtype for x in arrays]


def check_cross_entropy(logits, labels, implementation, **options):
    check(
        lambda z: jaxops.cross_entropy(z, labels, **options, implementation=implementation),
        lambda z: by_definition(z, labels, **options),
        logits,
    )
