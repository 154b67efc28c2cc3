"""On two H100s each kernel runs on its own shard. A bare Pallas call would gather silently."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops

X = jax.ShapeDtypeStruct((4, 256, 8, 128), jnp.bfloat16)


def attention(x):
    return jaxops.dot_product_attention(x, x, x, is_causal=True)


def norm_and_reductions(x):
    y = jaxops.softmax(jaxops.rms_norm(x, axis=(1, 2, 3)), axis=(1, 2, 3))
    return y * jaxops.max_with_index(x, axis=(1, 2, 3), keepdims=True)[0]


def ring(x):
    return jaxops.ring_attention(x, x, x, axis_name="device", is_causal=True)


def training_step(function, spec, x):
    if spec is not None:
        mesh = jax.typeof(x).sharding.mesh
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    out, pull = jax.vjp(function, x)
    return pull(out)


@pytest.mark.parametrize(
    ("function", "axis", "kind"),
    [
        (attention, 0, "auto"),
        (attention, 2, "explicit"),
        (attention, 2, "shard_map"),
        (norm_and_reductions, 0, "auto"),
        (norm_and_reductions, 0, "explicit"),
        (norm_and_reductions, 0, "shard_map"),
        (ring, 1, "shard_map"),
    ],
)
def test_no_gather(compile_for, function, axis, kind):
    spec = P(*[None] * axis, "device")
    step = functools.partial(training_step, function, spec if kind == "shard_map" else None)
    axis_type = AxisType.Auto if kind == "auto" else AxisType.Explicit
    hlo = compile_for("H100", step, X, specs=[spec], axis_type=axis_type).hlo
    assert len(re.findall(r'custom_call_target="mosaic_gpu', hlo)) >= 3
    assert not re.findall(r"all-gather|all-to-all|all-reduce", hlo)
    assert "[4,256,8,128]" not in hlo
