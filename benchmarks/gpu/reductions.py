"""Reductions, softmax and the norm layers: GB/s beside XLA and a plain copy."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.gpu.timing import print_header, print_row, seconds_per_call


class Case(NamedTuple):
    """A call of a public op. Each input has at least 256 MiB, several times the L2 cache."""

    op: str
    shape: tuple[int, ...]
    axis: int
    dtype: str
    backward: bool = False


CASES = (
    Case("sum", (16384, 8192), 1, "float32"),
    Case("sum", (16384, 8192), 0, "bfloat16"),
    Case("vector_norm", (2**27,), 0, "float32"),
    Case("max_with_index", (16384, 8192), 1, "bfloat16"),
    Case("max_with_index", (32, 4096, 1024), 1, "float32"),
    Case("argmax", (2048, 50257), 1, "float32"),
    Case("cumulative_sum", (16384, 8192), 1, "float32"),
    Case("logsumexp", (1024, 131072), 1, "bfloat16"),
    Case("softmax", (131072, 1024), 1, "bfloat16", backward=True),
    Case("softmax", (4096, 32768), 1, "float32"),
    Case("softmax", (1024, 131072), 1, "float32"),
    Case("layer_norm", (131072, 1024), 1, "float32", backward=True),
    Case("layer_norm", (32768, 4096), 1, "bfloat16", backward=True),
    Case("rms_norm", (16384, 8192), 1, "bfloat16", backward=True),
)
_PARAMETERS = {"layer_norm": 2, "rms_norm": 1}
_TINY_EXTENT = 32
# Of the largest magnitude. Indices must be equal.
_TOLERANCE = {"float32": 1e-4, "bfloat16": 2e-2}


def _check(name: str, actual: Any, expected: Any) -> None:
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        if jnp.issubdtype(a.dtype, jnp.floating):
            error = float(_relative_error(a, b))
            if not error <= _TOLERANCE[a.dtype.name]:
                raise AssertionError(f"{name}: off by {error:.3g} of the largest value")
        elif not jnp.array_equal(a, b):
            raise AssertionError(f"{name}: the indices differ from XLA's")


@jax.jit
def _relative_error(a: Array, b: Array) -> Array:
    a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    return jnp.abs(a - b).max() / jnp.abs(b).max()


def _passes(case: Case, operands: Sequence[Array], implementation: str) -> list[Callable[[], Any]]:
    op = jax.jit(
        functools.partial(getattr(jaxops, case.op), axis=case.axis, implementation=implementation)
    )
    passes: list[Callable[[], Any]] = [lambda: op(*operands)]
    if case.backward:
        _, pull = jax.vjp(op, *operands)
        backward, dy = jax.jit(lambda pull, dy: pull(dy)), jnp.flip(operands[0])
        passes.append(lambda: backward(pull, dy))
    return passes


def _report(case: Case, tiny: bool) -> None:
    shape = tuple(min(size, _TINY_EXTENT) for size in case.shape) if tiny else case.shape
    shapes = [shape] + [(shape[case.axis],)] * _PARAMETERS.get(case.op, 0)
    operands = [jax.random.normal(jax.random.key(i), s, case.dtype) for i, s in enumerate(shapes)]
    x = operands[0]
    copy = 2 * x.nbytes / seconds_per_call(functools.partial(jax.jit(jnp.copy), x), tiny)

    contenders = zip(_passes(case, operands, "pallas"), _passes(case, operands, "xla"), strict=True)
    for is_backward, (ours, xla) in enumerate(contenders):
        name = f"{case.op} backward" if is_backward else case.op
        results = ours()
        _check(name, results, xla())
        # The least that any implementation moves. A backward pass reads a cotangent too.
        moved = (1 + is_backward) * x.nbytes + sum(y.nbytes for y in jax.tree.leaves(results))
        speeds = [moved / seconds_per_call(call, tiny) for call in (ours, xla)]
        cells = [name, f"{case.dtype} {list(shape)}", str(case.axis)]
        cells += [f"{speed / 1e9:.0f}" for speed in (*speeds, copy)]
        print_row([*cells, f"{speeds[0] / copy:.0%}"])


def run(tiny: bool) -> None:
    """Checks each case against XLA, then prints its bandwidth."""
    columns = ["op", "input", "axis", "jaxops", "XLA", "copy", "jaxops / copy"]
    print_header("Reductions and normalization, GB/s", columns)
    for case in CASES:
        _report(case, tiny)
