"""Packed sequences stay apart, and cost no more together than one by one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.support import assert_close, quick_jit, temporaries

shaped = jax.ShapeDtypeStruct


def packed(query, pool, table, lengths, starts, **options):
    keys = jnp.zeros_like(pool)
    return jaxops.paged_attention(query, keys, pool, table, lengths, query_starts=starts, **options)


def exported(arguments, tokens, batch):
    """Returns `packed` for any number of tokens, and perhaps of sequences."""
    query, pool, table, *_ = arguments
    t, b = jax.export.symbolic_shape(f"{tokens}, {batch}")
    shapes = [(t, *query.shape[1:]), pool.shape, (b, table.shape[1]), (b,), (b + 1,)]
    specs = (shaped(shape, x.dtype) for shape, x in zip(shapes, arguments, strict=True))
    return jax.export.export(jax.jit(packed))(*specs).call


def test_one_sequences_nan_reaches_no_other():
    query, pool = np.zeros((5, 1, 1), "f"), np.float32([np.nan, 3]).reshape(2, 1, 1, 1)
    paging = [np.int32(x) for x in ([[0], [1]], [1, 1], [1, 2, 3])]
    arguments, expected = (query, pool, *paging), np.float32([0, np.nan, 3, 0, 0])
    for function in (
        *(functools.partial(packed, implementation=name) for name in (None, "xla", "reference")),
        exported(arguments, "t", "b"),
    ):
        assert_close(quick_jit(function)(*arguments).ravel(), expected)

    def loss(query, pool):
        return (packed(query, pool, *paging) ** 2).sum()

    d_query, d_pool = quick_jit(jax.grad(loss, (0, 1)))(query, pool)
    assert (d_query[2:] == 0).all()
    assert d_pool[1].item() == 6


@pytest.mark.parametrize("implementation", [None, "xla", "reference"])
def test_many_uneven_sequences(implementation, rng):
    counts = rng.permutation([*rng.integers(0, 4, 299), 40])
    starts, table = 2 + np.cumsum([0, *counts]), rng.permutation(300)[:, None]
    pool = rng.normal(size=(300, 40, 1, 1)).astype("f")
    means = pool[table[:, 0], :, 0, 0].cumsum(1) / np.arange(1, 41)
    expected = np.pad(means[np.arange(40) < counts[:, None]], 2)
    function = quick_jit(functools.partial(packed, implementation=implementation))
    actual = function(np.zeros((len(expected), 1, 1), "f"), pool, table, counts, starts)
    assert_close(actual.ravel(), expected)


def batch_of(sequences):
    integers = (shaped(x, "i") for x in ((sequences, 4), (sequences,), (sequences + 1,)))
    return shaped((16 * sequences, 2, 8), "f"), shaped((64, 16, 2, 8), "f"), *integers


@pytest.mark.parametrize("form", ["gradient", "export"])
def test_memory_is_linear_in_the_sequences(form):
    function = jax.grad(lambda *xs: jnp.sin(packed(*xs)).sum(), (0, 1))
    if form == "export":
        function = exported(batch_of(8), "t", "b")
    few, many = (temporaries(function, *batch_of(n)) for n in (8, 80))
    assert many < 12 * few


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_the_forward_pass_pairs_no_token_with_every_sequence(implementation):
    function = functools.partial(packed, implementation=implementation)
    assert temporaries(function, *batch_of(2500)) < 16 * 2**20
