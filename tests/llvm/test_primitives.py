"""JAX's elementwise primitives in a kernel, against XLA, on all mixes of awkward numbers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops.llvm.attention import functions
from jaxops.llvm.codegen.control import Span, vectors
from jaxops.numerics import mods
from tests.llvm.kernels import run

NUMBERS = {
    "float32": [0, -0.0, 0.5, -0.5, 1, 1.5, 2.5, -3, 7.25, 300, 3e9, -3e9, np.inf, -np.inf, np.nan],
    "int32": [0, 1, -1, 2, -7, 31, 32, 33, 300, 2**31 - 1, -(2**31)],
    "uint8": [0, 1, 2, 7, 8, 9, 128, 255],
    "bool": [False, True],
}
ORDER = [lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lax.max, lax.min]
ARITHMETIC = [lax.add, lax.sub, lax.mul, lax.div, lax.rem, jnp.floor_divide, jnp.mod]
BITS = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda x, y: ~x]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
CASTS = [lambda x, t=t: x.astype(t) for t in ("f4", "i4", "i1", "u1", "bool", "bfloat16", "f2")]
SIGNS = [lax.neg, lax.sign, jnp.square, lambda x: x**5, lambda x: jnp.clip(x, 1, 7)]
REAL = [
    *(lax.abs, lax.floor, lax.ceil, lax.round, jnp.round, lax.is_finite, lax.sqrt, lax.rsqrt),
    *(lax.exp, lax.exp2, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.logistic, lax.sin, lax.cos),
    *(lambda x: x**-2, jax.nn.softplus, jax.nn.relu, jax.nn.silu),
]
BINARY = {
    "float32": [*ORDER, *ARITHMETIC[:5], lax.pow],
    "int32": [*ORDER, *ARITHMETIC, *BITS, *SHIFTS],
    "uint8": [*ORDER, *ARITHMETIC, *BITS, *SHIFTS],
    "bool": [*ORDER, *BITS],
}
UNARY = {"float32": [*SIGNS, *REAL], "int32": [*SIGNS, lax.abs], "uint8": SIGNS, "bool": []}


def in_a_kernel(all_functions, x, y):
    traced = [mods.trace(f, x.dtype, y.dtype) for f in all_functions]
    assert not any(functions.unsupported_reason(mod) for mod, _, _ in traced)

    def kernel(task):
        for span in vectors(task.buffers["x"].shape[0]):
            scalars = [task.buffers[name][Span(*span)] for name in "xy"]
            for i, (mod, _, _) in enumerate(traced):
                task.buffers[f"{i:02}"][span] = functions.run(mod, [], scalars)

    results = {f"{i:02}": jax.ShapeDtypeStruct(x.shape, t[2].dtype) for i, t in enumerate(traced)}
    return run(kernel, {"x": x, "y": y}, results).values()


@pytest.mark.parametrize("dtype", NUMBERS)
def test_rules(dtype):
    x, y = np.array(list(itertools.product(NUMBERS[dtype], repeat=2)), dtype).T
    each = [*BINARY[dtype], *(lambda x, _, f=f: f(x) for f in UNARY[dtype] + CASTS)]
    expected = jax.jit(lambda x, y: [f(x, y) for f in each])(x, y)
    for i, (a, b) in enumerate(zip(in_a_kernel(each, x, y), expected, strict=True)):
        tolerance = 1e-6 * (b.dtype == np.float32)
        a, b = (np.asarray(z).astype(np.float64) for z in (a, b))
        np.testing.assert_allclose(a, b, rtol=tolerance, err_msg=f"function {i}")


@pytest.mark.parametrize(("exact", "farthest"), [(8, 128), (16, 128), (16, 1024), (128, 512)])
def test_logarithmic_buckets_have_the_edges_of_xla(exact, farthest):
    def bucket(distance, _):
        ratio = jnp.log(distance / exact) / np.log(farthest / exact)
        return jnp.where(distance < exact, distance, exact + (ratio * exact).astype(jnp.int32))

    x = np.arange(5000, dtype=np.int32)
    np.testing.assert_array_equal(*in_a_kernel([bucket], x, x), jax.jit(bucket)(x, x))
