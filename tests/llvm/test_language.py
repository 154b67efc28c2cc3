"""Tails, the checked mode, and the order of tasks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops.llvm.codegen.control import Span, loop, vectors
from jaxops.llvm.codegen.tile import tile, totals, transpose_square
from jaxops.llvm.codegen.values import iota, lanes
from tests.llvm.kernels import PLANS, run

plans = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)


@plans
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tail_touches_nothing_beyond_it(dtype, plan):
    def kernel(task):
        x, y = (task.buffers[name].at(task.number) for name in "xy")
        for span in vectors(task.number):
            y[span] = x[span] + 1

    x = np.arange(40 * 40).reshape(40, 40) % 99
    y = run(kernel, {"x": x.astype(jnp.dtype(dtype))}, {"y": jnp.zeros(x.shape, dtype)}, plan, 40)
    np.testing.assert_array_equal(y["y"].astype(int), np.tril(x + 1, -1))


@plans
def test_products_and_shuffles(plan, rng):
    def kernel(task):
        x, y, whole = task.buffers["x"], task.buffers["y"], Span(0, lanes())
        transpose_square(x, 0, y, 0)
        y[lanes(), whole] = totals([x[i, whole] for i in range(lanes())])
        sums = tile(2, 1, loop(0, lanes()), lambda r, i: x[r, i], lambda i, _: x[i, whole])
        for r, (row,) in enumerate(sums):
            y[lanes() + 1 + r, whole] = row

    n = plan["lanes"]
    x = rng.integers(-9, 9, (n, n)).astype(np.float32)
    y = run(kernel, {"x": x}, {"y": jax.ShapeDtypeStruct((n + 3, n), "float32")}, plan)["y"]
    np.testing.assert_array_equal(y, np.vstack([x.T, x.sum(1), x[:2] @ x]))


ACCESSES = {
    "load": lambda x, y, i: y.__setitem__(0, x[0, i + 19]),
    "span": lambda x, y, i: y.__setitem__(0, x[0, Span(i + 17, 3)][0]),
    "gather": lambda x, y, i: y.__setitem__(0, x[0, iota(4) + i + 16][0]),
    "row": lambda x, y, i: y.__setitem__(0, x.at(-i)[0]),
    "store": lambda x, y, i: y.__setitem__(i * 2**40, 1),
    "tail": lambda x, y, i: y.__setitem__(Span(0, i + 1), 1),
}


@pytest.mark.parametrize("name", ACCESSES)
def test_a_stray_access_is_an_error_that_names_the_kernel_and_the_buffer(name):
    def kernel(task):
        ACCESSES[name](task.buffers["x"], task.buffers["y"], task.sizes["i"])

    def call(i):
        operands, results = {"x": jnp.ones((2, 20))}, {"y": jnp.zeros(1)}
        return run(kernel, operands, results, {"checked": True}, i=i)["y"].tolist()

    assert call(0) == [1]
    buffer = "y" if name in ("store", "tail") else "x"
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=f"example .* to {buffer}"):
        call(1)


def test_tasks_that_wait_take_their_turns_in_order():
    def kernel(task):
        y = task.buffers["y"]
        for step in loop(0, y.shape[0]):
            task.wait(step + 1, lambda _: True)
            y[step] = y[step] * 3 + task.number.astype("uint32")
            task.publish(step + 1)

    expected = sum(i * 3 ** (499 - i) for i in range(500)) % 2**32
    y = run(kernel, {}, {"y": jnp.zeros(300, "uint32")}, tasks=500)["y"]
    assert set(y.tolist()) == {expected}


def test_a_value_cannot_steer_python():
    def kernel(task):
        if task.number > 0:
            task.buffers["y"][0] = 1

    with pytest.raises(TypeError, match="use when"):
        run(kernel, {}, {"y": jnp.zeros(1)})
