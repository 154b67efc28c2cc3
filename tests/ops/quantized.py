"""Random quantized weights, beside what NumPy makes of their numbers."""

import jax.numpy as jnp
import numpy as np

import jaxops


def draw_weight(rng, shape, dtype, group=None, offset=False, scales="float16"):
    """Returns a `QuantizedWeight`, and the same in float64."""
    limits, size = jnp.iinfo(jnp.dtype(dtype)), group or shape[-1]
    values = rng.integers(limits.min, limits.max + 1, shape)
    scale, shift = rng.normal(size=(2, *shape[:-1], shape[-1] // size)).astype(jnp.dtype(scales))
    weight = jaxops.QuantizedWeight.from_values(
        values, scale, shift if offset else None, dtype=dtype
    )
    scale, shift = (x.astype(np.float64).repeat(size, -1) for x in (scale, shift))
    return weight, values * scale + shift * offset


def assert_rounded(actual, x, weight):
    """Allows 7 standard deviations of the error from rounding x to 16 bits."""
    step = np.abs(x).max() / 2**15
    assert (np.abs(actual - x @ weight.T) <= 2 * step * np.linalg.norm(weight, axis=-1)).all()
