"""Shapes that take the reduction skeleton down each of its paths, to interpret and to compile."""

import contextlib
import functools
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


def _both_passes(op, *operands):
    out, pull = jax.vjp(op, *operands)
    return out, pull(-out)


def call(name, case, where=None):
    """Returns a function that runs an op's kernels, backward too, then its arguments."""
    op = functools.partial(getattr(jaxops, name), axis=case.axes, implementation="pallas")
    operands = [jax.ShapeDtypeStruct(case.shape, case.dtype)]
    if where is not None:
        op = functools.partial(op, where=where)
    parameters = {"layer_norm": 2, "rms_norm": 1}.get(name, 0)
    operands += [jax.ShapeDtypeStruct(case.slice_shape, jnp.float32)] * parameters
    has_backward = parameters or name in ("softmax", "log_softmax", "logsumexp")
    return functools.partial(_both_passes, op) if has_backward else op, *operands


# Sizes at which the kernels are used, in every plan. All have aligned rows.
LARGE = [
    ("sum", Case((8192, 8192), (1,))),
    ("max_with_index", Case((8192, 8192), (0,), "bfloat16")),
    ("vector_norm", Case((2**28,), (0,))),
    ("softmax", Case((65536, 1024), (1,), "bfloat16")),
    ("log_softmax", Case((4096, 131072), (1,))),
    ("layer_norm", Case((16384, 4096), (1,), "bfloat16")),
    ("rms_norm", Case((8192, 8192), (1,), "bfloat16")),
    ("rms_norm", Case((8192, 16384), (1,), "bfloat16")),
]


def resource_rows():
    """Yields the rows of the table in docs/reduction-kernels.md."""
    for name, case in LARGE:
        yield "H100", f"{case.dtype} {list(case.shape)}, axis {case.axes[0]}", *call(name, case)
