"""Every op is safe to swap into a larger program on an Auto mesh."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.programs import OPS, check_program
from tests.support import assert_close, quick_jit


def on_mesh(arrays, specs, shape=(4,)):
    mesh = jax.make_mesh(shape, ("a", "b")[: len(shape)], (AxisType.Auto,) * len(shape))
    return [
        jax.device_put(x, jax.NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)
    ]


@pytest.mark.parametrize("name", OPS)
def test_between_a_producer_and_a_loss(name):
    # That program's pages lie along its batch, and each device needs all of a pool's.
    batch = P() if name == "paged_attention" else P("a")
    check_program(name, "bfloat16", functools.partial(on_mesh, specs=[batch, P()]))


def lstm(x):
    return jaxops.lstm(
        x.swapaxes(0, 1), jaxops.LSTMWeights(*[np.ones((n, 4)) / 9 for n in (x.shape[2], 1)])
    ).hidden


@pytest.mark.parametrize(("devices", "heads"), [((4,), 2), ((6,), 3), ((6,), 2), ((2, 3), 2)])
@pytest.mark.parametrize(
    "op",
    [
        jaxops.rms_norm,
        lambda x: jaxops.dot_product_attention(x, x, x),
        lambda x: jaxops.max_with_index(x, axis=0)[0],
        lstm,
    ],
    ids=["rms_norm", "attention", "max_with_index", "lstm"],
)
def test_a_sharding_that_covers_part_of_a_mesh_axis(op, devices, heads, rng):
    def program(x):
        return jax.value_and_grad(lambda x: jnp.sin(op(x.reshape(len(x), heads, -1))).sum())(x)

    x = rng.normal(size=(64, 72)).astype(np.float32)
    placed = on_mesh([x], [P(None, tuple("ab"[: len(devices)]))], devices)
    assert_close(quick_jit(program)(*placed), quick_jit(program)(x))


def test_other_devices_leave_the_tuned_path_on():
    x = jnp.ones((4096, 64))
    largest = functools.partial(jaxops.max, axis=0)
    assert jaxops.explain(largest, x)[0].implementation == "llvm"
    assert "jaxops_max" in jax.jit(largest).lower(x).as_text()
    (choice,) = jaxops.explain(largest, *on_mesh([x], [P("a")]))
    assert choice.implementation == "reference"
    assert "would gather" in choice.passed_over["llvm"]


@pytest.mark.parametrize("name", ["max", "std", "vector_norm", "logsumexp", "softmax", "rms_norm"])
def test_a_sharded_reduced_axis_is_not_gathered(name, rng):
    x, op = (
        rng.normal(size=(1024, 1024)).astype(np.float32),
        functools.partial(getattr(jaxops, name), axis=0),
    )
    (placed,) = on_mesh([x], [P("a")])
    program = jax.jit(op, in_shardings=placed.sharding).lower(x).compile()
    assert "all-gather" not in program.as_text()
    assert_close(program(placed), op(x))


CACHED = """
import jax, jax.numpy as jnp, jaxops
mesh = jax.make_mesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
x = jnp.arange(2.0**13).reshape(2, 64, 2, 32) % 7
x = jax.device_put(x, jax.NamedSharding(mesh, jax.P("a")))
ops = [jaxops.softmax, jaxops.layer_norm, lambda x: jaxops.argmax(x, axis=1)]
ops += [lambda x, s=s: jaxops.dot_product_attention(x, x, x, scale=s) for s in (0.01, 1.0)]
print(*(jax.jit(lambda x: jnp.square(op(x)).sum())(x) for op in ops))
"""


@pytest.mark.parametrize("stable_keys", ["0", "1"])
def test_a_second_process_finds_the_program_in_the_persistent_cache(stable_keys, tmp_path):
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        "JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY": stable_keys,
    }

    def run():
        printed = subprocess.check_output([sys.executable, "-c", CACHED], env=environment)
        return printed.split(), sorted(tmp_path.iterdir())

    first = run()
    assert run() == first
    assert len(set(first[0])) == 5  # Nor does one program stand in for another.
