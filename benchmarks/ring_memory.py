"""Prints ring attention's temporary memory on each device. It compiles, and runs nothing."""

import functools
from typing import Any

import jax
import numpy as np

import jaxops

SHAPE = (1, 65536, 8, 64)


def temporaries(devices: int, gradient: bool) -> float:
    """Returns the MiB of temporaries on each of so many devices, for causal float32 attention."""
    mesh, by_time = (
        jax.sharding.Mesh(np.array(jax.devices()[:devices]), "time"),
        jax.P(None, "time"),
    )
    local = functools.partial(jaxops.ring_attention, axis_name="time", is_causal=True)
    ring = jax.shard_map(local, mesh=mesh, in_specs=by_time, out_specs=by_time)
    function = jax.grad(lambda *a: (ring(*a) ** 2).sum(), (0, 1, 2)) if gradient else ring
    x = jax.ShapeDtypeStruct(SHAPE, np.float32, sharding=jax.NamedSharding(mesh, by_time))
    program: Any = jax.jit(function).lower(x, x, x).compile()
    return program.memory_analysis().temp_size_in_bytes / 2**20


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    print("| devices | forward, MiB | gradient, MiB |\n| --: | --: | --: |")
    for count in (1, 2, 4, 8):
        print(f"| {count} | {temporaries(count, False):.0f} | {temporaries(count, True):.0f} |")
