"""Shapes that take the reduction skeleton down each of its paths. Each is interpreted and compiled."""

import contextlib
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from pallas_kernels import gpus


class Case(NamedTuple):
    shape: tuple
    axes: tuple
    dtype: str = "float32"

    def normal(self, rng, shape=None):
        return rng.normal(size=self.shape if shape is None else shape).astype(jnp.dtype(self.dtype))

    @property
    def slice_shape(self):
        return tuple(self.shape[a] for a in self.axes)


# No length is a multiple of what the threads cover, unless its name says so.
CASES = {
    "short_rows": Case((37, 13), (1,)),  # Several rows for each thread; scalar loads.
    "warp_rows": Case((9, 1000), (1,), "bfloat16"),  # A warp for each row; 16-byte loads.
    "block_rows_even": Case((2, 32, 64), (1, 2), "float16"),  # A whole block for each row.
    "staged_rows": Case((2, 9002), (1,)),  # Too long for registers.
    "split_row": Case((70_001,), (0,)),  # Too long for shared memory.
    "columns": Case((2, 50, 72), (1,), "bfloat16"),  # Warps exchange 32-byte vectors.
    "long_columns": Case((1900, 36), (0,)),  # Split too.
    "tiny": Case((3,), (0,)),  # Most threads repeat another's work.
}


@contextlib.contextmanager
def small_gpu():
    """Interprets for a GPU of one multiprocessor, which a small array keeps busy."""
    limits = gpus.limits((8, 0))._replace(multiprocessors=1)
    with mock.patch.dict(gpus._LIMITS, {(8, 1): limits}), jaxops.interpret_kernels("8.1"):
        yield


def interpreted(function, *arguments):
    with jaxops.interpret_kernels():
        return jax.tree.map(np.asarray, jax.jit(function)(*arguments))


def value_and_pullback(function, cotangents, *arguments):
    outputs, pull = jax.vjp(function, *arguments)
    return outputs, pull(cotangents)
