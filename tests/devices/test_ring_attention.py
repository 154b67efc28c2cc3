"""Ring attention against the float64 oracle on whole arrays."""

import functools

import jax
import numpy as np
import pytest
from jax import P

import jaxops
from benchmarks.ring_memory import temporaries
from tests.ops.attention.cases import Case, check_case, make_case
from tests.support import assert_close, check_transformation

T = 48


def on_ring(arrays, options, devices=4, axis_type=jax.sharding.AxisType.Auto):
    """Calls ring attention on whole arrays, sharding each one's axis of queries."""
    first = options.get("heads_first")
    vectors = P(None, None, "time") if first else P(None, "time")
    specs = dict.fromkeys(["query", "key", "value"], vectors)
    specs |= dict.fromkeys(["bias", "mask"], P(None, None, "time"))
    specs |= dict.fromkeys(["segment_ids", "key_end"], P(None, "time"))
    passed = arrays | {name: x for name, x in options.items() if name in specs}
    static = {name: x for name, x in options.items() if name not in specs}
    return jax.shard_map(
        lambda passed: jaxops.ring_attention(**passed, **static, axis_name="time"),
        mesh=jax.make_mesh((devices,), ("time",), (axis_type,)),
        in_specs=({name: specs.get(name, P()) for name in passed},),
        out_specs=vectors,
    )(passed)


class RingCase(Case):
    def ours(self, implementation):
        options = self.options | {"implementation": implementation}
        return lambda *arrays: on_ring(dict(zip(self.arrays, arrays, strict=True)), options)


def ring_case(s=T, dtype=np.float32, **options):
    case = make_case((2,), T, s, 4, 2, 8, dtype, **options)
    return RingCase(case.arrays, case.options)


CASES = {
    "causal": {"is_causal": True, "return_residual": True},
    "window within a shard": {"is_causal": True, "local_window_size": 5, "heads_first": True},
    "window on both sides": {"local_window_size": (13, 2), "sinks": True, "return_residual": True},
    "lengths": {
        "query_seq_lengths": np.array([30, 48]),
        "key_value_seq_lengths": np.array([17, 0]),
    },
    "segments": {"segment_ids": np.repeat([[0, 1, 0], [2, 2, 3]], [7, 22, 19], 1)},
    "bias and mask": {"bias": (1, 4, T, T), "mask": (2, 1, T, T), "logits_soft_cap": 2.0},
    "more keys": {
        "s": 80,
        "is_causal": True,
        "query_offset": 32,
        "key_start": np.array([[3], [40]]),
        "key_end": np.arange(T)[None] + 25,
    },
    "bfloat16": {"dtype": jax.numpy.bfloat16, "is_causal": True},
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients(name):
    check_case(ring_case(**CASES[name]), None)


@pytest.mark.parametrize("transformation", ["jvp", "vmap_grad", "grad_grad", "scan_checkpoint"])
def test_transformation(transformation):
    case = ring_case(is_causal=True)
    check_transformation(transformation, case.ours(None), case.oracle, *case.arrays.values())


def test_one_key_gives_the_mask_of_one_device():
    case = ring_case(dropout_rate=0.4, dropout_key=jax.random.key(1))
    expected = jaxops.dot_product_attention(**case.arrays, **case.options)
    assert_close(jax.jit(case.ours(None))(*case.arrays.values()), expected)


def test_explicit_mesh():
    case, explicit = ring_case(is_causal=True), jax.sharding.AxisType.Explicit
    expected = jaxops.dot_product_attention(**case.arrays, **case.options)
    place = jax.NamedSharding(jax.make_mesh((8,), ("time",), (explicit,)), P(None, "time"))
    assert_close(on_ring(jax.device_put(case.arrays, place), case.options, 8, explicit), expected)


def test_memory_falls_in_proportion():
    two, eight = (temporaries(devices, gradient=True) for devices in (2, 8))
    # A tile's fixed scratch space is a few hundredths of either.
    assert eight < 1.1 * two / 4


def test_one_device_holds_no_copy_of_its_output():
    assert temporaries(1, gradient=False) < 32  # MiB, of which the output has 128.


def test_bad_input():
    x = np.ones((1, 8, 1, 2), np.float32)
    ring = functools.partial(on_ring, {"query": x, "key": x, "value": x})
    with pytest.raises(ValueError, match="axis_name='time' is not an axis"):
        jaxops.ring_attention(x, x, x, axis_name="time")
    with pytest.raises(TypeError, match="no option 'causal'"):
        ring({"causal": True})
    with pytest.raises(ValueError, match="key_value_seq_lengths must be between 0 and 8"):
        ring({"key_value_seq_lengths": 9})


def test_the_backward_pass_reads_no_rounded_output():
    # Each shard's output, 257 or 261, lies between two bfloat16 numbers. Equal keys make dq 0.
    query, key = (np.full((1, T, 1, 1), x, jax.numpy.bfloat16) for x in (0, 8))
    value = (
        (256 + np.arange(T) % 2 * 2 + np.arange(T) // 24 * 4).astype(key.dtype).reshape(key.shape)
    )

    def total(query):
        return on_ring({"query": query, "key": key, "value": value}, {"scale": np.array(1.0)}).sum()

    np.testing.assert_allclose(jax.jit(jax.grad(total))(query).astype(float), 0, atol=0.1)
