"""`create_block_mask` counts in small steps, whatever its sizes."""

import jax
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention import block_mask
from tests.support import temporaries


def banded(b, h, q, k):
    return abs(q - k) < 9 * b + 5 * h


@pytest.mark.parametrize(
    ("function", "size"),
    [(banded, 3), (banded, 11), (lambda b, h, q, k: k < 10 * b, 9), (lambda b, h, q, k: q > h, 50)],
)
def test_steps_that_cut_every_axis(function, size, monkeypatch):
    monkeypatch.setattr(block_mask, "_PAIRS_IN_A_STEP", 50)
    monkeypatch.setattr(block_mask, "_LONGEST_PIECE", 4)
    matrix = function(*np.indices((3, 5, 23, 31)))
    some, every = (
        join.reduceat(join.reduceat(matrix, range(0, 23, size), 2), range(0, 31, size), 3)
        for join in (np.logical_or, np.logical_and)
    )
    blocks = jaxops.create_block_mask(function, 3, 5, 23, 31, block_size=size).blocks
    np.testing.assert_array_equal(np.broadcast_to(blocks, some.shape), 1 * some + every)


@pytest.mark.parametrize(
    ("shape", "size"),
    [((32, 32, 16384, 16384), 128), ((1, 1, 128, 2**24), 128), ((1, 1, 2**16, 2**16), 2**30)],
)
def test_memory(shape, size):
    def create():
        return jaxops.create_block_mask(banded, *shape, block_size=size).blocks

    assert temporaries(create) < 64 * 2**20


@pytest.mark.parametrize(
    ("sizes", "size", "message"),
    [
        ((8, 8), 2**40, "block_size must be at most"),
        ((8, 2**40), 128, "keys must be at most"),
        ((10**9, 10**9), 128, "block_size must leave fewer"),
    ],
)
def test_an_absurd_size(sizes, size, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: jaxops.create_block_mask(banded, 1, 1, *sizes, block_size=size))
