"""Along whichever axis an operand is split, an op gives what it gives on one device.

The whole sweep takes minutes, so a plain run takes one split of each op on each kind of mesh, and
no gradient. `JAXOPS_EVERY_AXIS=1` takes them all, in every dtype, with gradients.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from tests.calls import CALLS, draw_call
from tests.support import assert_close, quick_jit

WHOLE = os.environ.get("JAXOPS_EVERY_AXIS") == "1"
both_meshes = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])


def attention(draw, stored=None, **options):
    options |= {
        "bias": draw(2, 4, 6, 6),
        "mask": draw(2, 4, 6, 6) > -1,
        "sinks": draw(4),
        "segment_ids": np.arange(12).reshape(2, 6) // 4,
        "key_start": np.arange(12).reshape(2, 6) % 2,
        "key_value_seq_lengths": np.array([6, 5]),
        "query_offset": np.array([0, 1]),
        "is_causal": True,
        "key_scale": draw(2, 6, 2),
        "value_scale": draw(2, 6, 2),
    }
    cache = [draw(2, 6, 2, 4, dtype=stored) for _ in range(2)]
    return jaxops.dot_product_attention, [draw(2, 6, 4, 4), *cache], options


def paged(draw, stored=None, **options):
    pools = [draw(4, 2, 2, 4, dtype=stored) for _ in range(2)]
    paging = np.array([[3, 0], [1, 2], [2, -1]]), np.array([4, 3, 1])
    options |= {"query_starts": np.array([0, 2, 4, 5]), "sinks": draw(2)}
    options |= {"key_scale": draw(4, 2, 2), "value_scale": draw(4, 2, 2)}
    return jaxops.paged_attention, [draw(6, 2, 4), *pools, *paging], options


def flex(x, table, ids):
    def score_mod(score, b, h, q, k):
        return jax.nn.softplus(score) + table[h, (q - k) % 4]

    def mask_mod(b, h, q, k):
        return ids[b, q] == ids[b, k]

    blocks = jaxops.create_block_mask(mask_mod, 2, 2, 260, 260)
    return jaxops.flex_attention(x, x, x, score_mod=score_mod, block_mask=blocks)


def rope(draw):
    arrays = [draw(2, 4, 2, 6), np.arange(8).reshape(2, 4)]
    return jaxops.rope, arrays, {"frequencies": draw(2), "interleaved": True}


def quantized(draw, op, *arguments):
    weight = jaxops.quantize_weight(draw(96, 64), "int4", group_size=16)
    return op, [draw(4, 64), weight, *arguments], {}


# Operands, dtypes and back ends that the calls of `CALLS` do not reach.
MORE = {
    "attention with options": attention,
    "attention on xla, int8": functools.partial(attention, stored="int8", implementation="xla"),
    "attention, float8": functools.partial(attention, stored="float8_e4m3fn"),
    "packed pages": paged,
    "packed pages, int8": functools.partial(paged, stored="int8"),
    "packed pages on xla": functools.partial(paged, stored="float8_e4m3fn", implementation="xla"),
    "closures": lambda draw: (flex, [draw(2, 260, 2, 2), draw(2, 4), draw(2, 260) > 0], {}),
    "rope with options": rope,
    "linear, int4": lambda draw: quantized(draw, jaxops.linear),
    "loss, int4": lambda draw: quantized(draw, jaxops.linear_cross_entropy, np.arange(4)),
}


def call_of(name, dtype, rng):
    """Returns an op as a function of all its arrays, and those arrays."""

    def draw(*shape, dtype=None, default=dtype):
        return (rng.normal(size=shape) * (3 if dtype else 1)).astype(jnp.dtype(dtype or default))

    op, *arguments = MORE[name](draw) if name in MORE else draw_call(name, rng, jnp.dtype(dtype))
    leaves, tree = jax.tree.flatten(arguments)
    arrays = {i: x for i, x in enumerate(leaves) if np.ndim(x)}

    def call(*xs):
        given = dict(zip(arrays, xs, strict=True))
        args, kwargs = tree.unflatten([given.get(i, x) for i, x in enumerate(leaves)])
        return op(*args, **kwargs)

    return call, list(arrays.values())


def splits(arrays):
    """Yields each axis of each array that eight devices or fewer can split, and their number."""
    for i, x in enumerate(arrays):
        for axis, size in enumerate(x.shape):
            if devices := next((n for n in (2, 3, 5, 7) if size % n == 0), None):
                yield i, axis, devices


def run_split(function, arrays, split, axis_type):
    i, axis, devices = split
    specs = [P(*[None] * axis, "a") if j == i else P() for j in range(len(arrays))]
    with jax.set_mesh(jax.make_mesh((devices,), ("a",), (axis_type,))):
        return function(*jax.device_put(list(arrays), specs))


def with_gradient(call, *arrays):
    def loss(*arrays):
        results = call(*arrays)
        smooth = [y for y in jax.tree.leaves(results) if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum((jnp.sin(jnp.where(jnp.isinf(y), 0, y)).sum() for y in smooth), 0.0), results

    moving = [i for i, x in enumerate(arrays) if x.dtype in (jnp.float32, jnp.bfloat16)]
    return jax.grad(loss, moving, has_aux=True)(*arrays)


def joined(gradients, results):
    """Some gradients are rounding errors alone, so all are measured against the largest."""
    return np.concatenate([np.ravel(x).astype("f") for x in gradients]), results


@both_meshes
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"] if WHOLE else ["float32"])
@pytest.mark.parametrize("name", [*CALLS, *MORE])
def test_a_split_operand_changes_nothing(name, dtype, axis_type, rng):
    call, arrays = call_of(name, dtype, rng)
    function = quick_jit(functools.partial(with_gradient, call) if WHOLE else call)
    finish = (lambda results: joined(*results)) if WHOLE else (lambda results: results)
    expected, every = finish(function(*arrays)), [*splits(arrays)]
    for split in every if WHOLE else [every[i] for i in rng.permutation(len(every))[:1]]:
        assert_close(finish(run_split(function, arrays, split, axis_type)), expected, dtype)


@both_meshes
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("kind", ["pages", "positions", "one position"])
def test_a_write_lands_at_its_global_index(kind, dtype, axis_type, rng):
    # Half of this cache is still large enough for the path that writes float8 in place.
    cache = rng.integers(-8, 8, (2, 32, 16, 64)).astype(jnp.dtype(dtype))
    expected = cache.copy()
    if kind == "pages":
        cache, expected = (x.reshape(32, 16, 2, 64) for x in (cache, expected))
        update, slots = np.full((4, 2, 64), 16, cache.dtype), np.array([33, 329, -1, 512])
        expected[2, 1] = expected[20, 9] = 16
        write, arrays = jaxops.write_pages, (cache, update, slots)
    elif kind == "positions":
        expected[0, 14:18] = expected[1, 30:] = 16
        write, arrays = (
            jaxops.update_cache,
            (cache, expected[:1, 14:18].repeat(2, 0), np.array([14, 30])),
        )
    else:
        expected[:, 14:18] = 16
        write, arrays = (
            functools.partial(jaxops.update_cache, position=14),
            (cache, expected[:, 14:18]),
        )
    function = quick_jit(write)
    for split in splits(arrays if WHOLE else arrays[:1]):
        actual = run_split(function, arrays, split, axis_type)
        np.testing.assert_array_equal(np.asarray(actual).astype("f"), expected.astype("f"))
        if split[0] == 0:
            assert actual.sharding.spec[split[1]] == "a"
