"""Runs ring attention and its gradient over every device of several hosts.

Start it once on each host, with `--host` from 0 up; host 0 listens at the coordinator's address:

    python examples/ring.py --coordinator first-host:8476 --hosts 2 --host 0
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def output_and_gradients(attention: Callable[..., Any], *arrays: Any) -> tuple[Any, ...]:
    """Returns the output, and the gradients of half its sum of squares."""
    out, pull = jax.vjp(attention, *arrays)
    return out, *pull(out)


def main() -> None:
    """Compares this host's shards with attention on one device."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--coordinator", required=True, help="address:port")
    parser.add_argument("--hosts", type=int, required=True)
    parser.add_argument("--host", type=int, required=True)
    parser.add_argument("--tokens", type=int, default=256, help="on each device")
    args = parser.parse_args()
    jax.distributed.initialize(
        args.coordinator, args.hosts, args.host, coordinator_bind_address=args.coordinator
    )

    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("time",))
    by_time = jax.NamedSharding(mesh, jax.P(None, "time"))
    shape = (1, args.tokens * mesh.size, 4, 32)
    data = np.random.default_rng(0).standard_normal((3, *shape), np.float32)
    arrays = [jax.make_array_from_callback(shape, by_time, x.__getitem__) for x in data]

    ring = jax.shard_map(
        functools.partial(jaxops.ring_attention, axis_name="time", is_causal=True),
        mesh=mesh,
        in_specs=by_time.spec,
        out_specs=by_time.spec,
    )
    results = jax.jit(functools.partial(output_and_gradients, ring))(*arrays)

    local = functools.partial(jaxops.dot_product_attention, is_causal=True)
    expected = output_and_gradients(local, *map(jnp.asarray, data))
    error = max(
        np.abs(np.asarray(shard.data) - np.asarray(whole)[shard.index]).max()
        for result, whole in zip(results, expected, strict=True)
        for shard in result.addressable_shards
    )
    print(f"host {args.host}: {shape[1]} tokens on {mesh.size} devices, largest error {error:.1e}")


if __name__ == "__main__":
    main()
