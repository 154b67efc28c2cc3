"""The vector plans, and a kernel that maps a function over arrays."""

import jax
import pytest

from jaxops.core.cpu import target_cpu
from jaxops.llvm.codegen.control import vectors
from jaxops.llvm.codegen.launch import launch

PLANS = {
    "sse": {"lanes": 4, "registers": 16, "bfloat16_dot": False},
    "neon": {"lanes": 4, "registers": 32, "bfloat16_dot": False},
    "avx2": {"lanes": 8, "registers": 16, "bfloat16_dot": False},
    "avx512": {"lanes": 16, "registers": 32, "bfloat16_dot": True},
}
# With no extension, a kernel converts float16 by itself, and has no masks and no FMA.
BARE = {**PLANS["sse"], "name": "generic", "features": ""}
own_and_bare = pytest.mark.parametrize("plan", [{}, BARE], ids=["host", "bare"])


def run(kernel, operands, results, plan=(), tasks=1, **sizes):
    cpu = target_cpu()._replace(**dict(plan))
    return launch("example", kernel, cpu, operands, results, tasks=tasks, nanoseconds=1e9, **sizes)


def elementwise(function, *arrays, dtype="float32", plan=()):
    def kernel(task):
        *xs, y = task.buffers.values()
        for span in vectors(y.shape[0]):
            y[span] = function(*(x[span] for x in xs))

    operands = {f"x{i}": x for i, x in enumerate(arrays)}
    return run(kernel, operands, {"y": jax.ShapeDtypeStruct(arrays[0].shape, dtype)}, plan)["y"]
