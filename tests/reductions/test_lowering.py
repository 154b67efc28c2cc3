"""The properties of the compiled programs on which their speed rests."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.xla.reductions import folding
from tests.reductions.oracle import winners
from tests.support import assert_close


def scratch_share(function, *shapes, dtype=jnp.float32):
    """Returns a program's temporary memory as a share of its first argument's."""
    arguments = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    memory = jax.jit(function).lower(*arguments).compile().memory_analysis()
    return memory.temp_size_in_bytes / (np.prod(shapes[0]) * np.dtype(dtype).itemsize)


@pytest.mark.parametrize(
    ("op", "shape", "axis"),
    [
        ("max_with_index", (4096, 4096), 0),
        ("max_with_index", (5000, 3001), 1),
        ("argmax", (64, 50257), 1),
        ("argmin", (7, 3001, 613), 1),
        ("vector_norm", (4096, 4096), 0),
    ],
)
def test_a_reduction_never_copies_its_input(op, shape, axis):
    assert scratch_share(lambda x: getattr(jaxops, op)(x, axis=axis), shape) < 0.25


def test_a_huge_argmax_leaves_little_for_its_later_folds():
    x = np.zeros((8200, 4096), np.float32)
    x[8199, 7] = x[4100, 9] = x[8000, 9] = 1
    for axis in (0, 1):
        assert scratch_share(functools.partial(jaxops.argmax, axis=axis), x.shape) < 0.05
    assert jaxops.argmax(x, axis=0)[6:10].tolist() == [0, 8199, 0, 4100]
    assert jaxops.argmax(x, axis=1)[8198:].tolist() == [0, 7]


@pytest.mark.parametrize("masked", [False, True])
def test_blocks_of_a_huge_axis_agree_on_the_first_winner(rng, masked, monkeypatch):
    monkeypatch.setattr(folding, "_HUGE_BYTES", 0)
    monkeypatch.setattr(folding, "_BLOCK_BYTES", 2**14)
    x = rng.integers(-90, 90, (2, 211, 3, 19)).astype(np.float32)
    x[0, 200:, 1, 2], x[..., 5] = np.nan, -np.inf
    options = {"where": rng.random((211, 1, 19)) < 0.3} if masked else {}
    for axis in (1, (1, 3)):
        values, indices = winners(x, axis, largest=True, **options)
        result = jaxops.max_with_index(x, axis=axis, **options)
        np.testing.assert_array_equal(result.values, values)
        np.testing.assert_array_equal(result.indices, indices)


def test_layer_norm_gradient_has_no_large_intermediate():
    def gradients(x, dy, scale, bias):
        return jax.vjp(jaxops.layer_norm, x, scale, bias)[1](dy)

    assert scratch_share(gradients, (8192, 1024), (8192, 1024), (1024,), (1024,)) < 0.25


@pytest.mark.parametrize(
    ("n", "finely"),
    [*((n, False) for n in (2, 17, 32, 100, 511, 513, 1000, 4099, 32768)), (32769, True)],
)
def test_parts_hold_each_element_once_and_know_its_position(n, finely):
    @jax.jit
    def cut(x):
        parts = folding.cut(x, 0, finely=finely)
        fresh = [True if part.fresh is None else part.fresh for part in parts]
        return [(p.take(x), p.start + p.steps, f) for p, f in zip(parts, fresh, strict=True)]

    parts = jax.device_get(cut(jnp.arange(n)))
    assert all((elements == positions).all() for elements, positions, _ in parts)
    assert (np.diff([elements for elements, _, _ in parts], axis=0) > 0).all()
    fresh = [elements[np.broadcast_to(flags, elements.shape)] for elements, _, flags in parts]
    assert sorted(np.concatenate(fresh).tolist()) == list(range(n))


def test_code_for_other_devices_agrees_with_the_code_for_the_cpu(rng, monkeypatch):
    x = rng.integers(-9, 9, (19, 3, 83)).astype(np.float32)

    def ops(x):
        def smooth(x):
            names = ("softmax", "logsumexp", "layer_norm", "rms_norm", "vector_norm")
            return [getattr(jaxops, name)(x, axis=(0, 2)) for name in names]

        values, pull = jax.vjp(smooth, x)
        return values, pull([y + 1 for y in values]), jaxops.min_with_index(x, axis=(0, 2))

    expected = jax.jit(ops)(x)
    run = jaxops.core.dispatch._Call._pass
    monkeypatch.setattr(
        jaxops.core.dispatch._Call, "_pass", lambda call, which, *_: run(call, which, False, False)
    )
    jax.clear_caches()
    assert_close(jax.jit(ops)(x), expected)
    jax.clear_caches()
