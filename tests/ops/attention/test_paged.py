"""Paged attention against each sequence alone in float64, and what it does with a bad table."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ops.attention.paged import _OP
from tests.backends import on_each
from tests.ops.attention import oracle
from tests.ops.attention.paging import PER_VECTOR, Case
from tests.support import TRANSFORMATIONS, assert_close, check_transformation, retarget, temporaries

each, tiled = on_each(_OP), on_each(_OP, reference=False)
MIB = 2**20
CASES = {
    "decode": Case((1300, 0, 17, 256, 257), heads=(8, 2), sizes=(64, 64)),
    "packed": Case((600, 70, 9, 49, 40), (131, 1, 0, 49, 17), padding=(2, 3), sinks=True),
    "window": Case((700, 41), 40, page=7, options={"local_window_size": (70, 0), "scale": 0.3}),
    "more_queries_than_keys": Case((2, 300), 140, page=1, heads=(1, 1), sizes=(5, 3)),
    "not_causal": Case((90, 5), (7, 5), options={"is_causal": False, "logits_soft_cap": 3}),
    "both_sides": Case((90, 30), 9, options={"is_causal": False, "local_window_size": (4, 2)}),
    "missing_pages": Case((200, 20), missing=((0, 4, -1), (0, 8, 999), (1, 0, -7), (1, 1, 999))),
    "bfloat16": Case((300, 90), (60, 1), dtype="bfloat16"),
    "narrow_pool": Case((300, 90), stored="float16"),
    "int8": Case((300, 70), (60, 1), stored="int8", scale_shape=PER_VECTOR),
    "float8": Case((300, 64), stored="float8_e4m3fn", scale_shape=(None,)),
    "float8_by_page": Case((99,), 3, stored="float8_e4m3fnuz", scale_shape=(None, 1, 1)),
    "float8_unscaled": Case((70,), 3, stored="float8_e5m2"),
}


def check(case, implementation, rng):
    arguments, keywords, expected = case.draw(rng)
    options = {"return_residual": True, "implementation": implementation, **case.options}
    actual = jax.jit(functools.partial(jaxops.paged_attention, **options))(*arguments, **keywords)
    assert actual.output.dtype == case.dtype
    assert_close(actual, expected, case.dtype)


@each
@pytest.mark.parametrize("name", CASES)
def test_results(name, implementation, rng):
    check(CASES[name], implementation, rng)


def test_float64(x64, rng):
    check(Case((300, 20), (20, 1), dtype="float64", sinks=True), "xla", rng)


@pytest.mark.parametrize("name", ["decode", "packed", "float8"])
def test_the_form_for_an_accelerator(name, monkeypatch, rng):
    retarget(monkeypatch, platform="other")
    jax.clear_caches()
    check(CASES[name], "xla", rng)
    jax.clear_caches()


def toy(table, lengths, queries=1, **options):
    """Equal logits on the values 10, 20 in page 2, and 60 in page 0."""
    values = np.float32([[60, np.nan], [np.nan, np.nan], [10, 20]]).reshape(3, 2, 1, 1)
    query = np.zeros((queries, 1, 1) if "query_starts" in options else (1, queries, 1, 1))
    return jaxops.paged_attention(query, values * 0, values, table, lengths, **options).ravel()


@each
@pytest.mark.parametrize(
    ("table", "length", "expected"),
    [
        ([2, 0], 3, [15, 30]),
        ([2, 3], 3, [15, 15]),
        ([-1, 0], 3, [0, 60]),
        ([2, 2], -4, [0, 0]),
        ([2], 2**31 - 1, [15, 15]),
    ],
)
def test_traced_faults_hide_keys(table, length, expected, implementation):
    run = jax.jit(functools.partial(toy, queries=2, implementation=implementation))
    assert_close(run(np.array([table]), np.array([length])), np.float32(expected))


@each
def test_a_traced_length_beyond_the_table_moves_no_query(implementation):
    options = {"queries": 3, "local_window_size": (0, 0), "implementation": implementation}
    assert jax.jit(lambda n: toy([[2]], n, **options))(np.array([3])).tolist() == [10, 20, 0]


@each
@pytest.mark.parametrize(
    ("starts", "expected"),
    [([0, 1, 4], [15, 10, 15]), ([-5, 2, 1], [10, 15, 0]), ([1, 1, 2], [0, 30, 0])],
)
def test_traced_starts_out_of_order_or_range(starts, expected, implementation):
    def run(starts):
        return toy([[2, 0]] * 2, [2, 3], 3, query_starts=starts, implementation=implementation)

    assert_close(jax.jit(run)(np.array(starts)), np.float32(expected))


def test_concrete_entries_that_no_query_sees_may_be_anything():
    assert toy([[-1, 0, 99]], [3], local_window_size=(0, 0)).tolist() == [60]
    table = np.array([[2**40, -1], [2, 0]])
    assert_close(toy(table, [4, 3], query_starts=[0, 0, 1]), np.float32([30]))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (([[2, 0]], [5]), {}, "key_lengths must be at most 4"),
        (([[2, 0]], [-1]), {}, "key_lengths must be at least 0"),
        (([[2, 3]], [3]), {}, r"page_table must .* got 3 at \[0, 1\]"),
        (([[-1, 0]], [3]), {"local_window_size": (1, 0)}, "page_table must name"),
        (([2, 0], [3]), {}, "page_table must have shape"),
        (([[2, 0]], [3, 3]), {}, "key_lengths must have shape"),
        (([[2, 0]], [3]), {"query_starts": [0, 2]}, "query_starts must be between 0 and 1"),
        (([[2, 0]], [3]), {"query_starts": [1, 0]}, "query_starts must not decrease"),
        (([[2, 0]], [3]), {"query_starts": [1]}, "query_starts must have shape"),
        (([[2, 0]], [3]), {"key_scale": np.ones((3, 2))}, "key_scale must broadcast"),
    ],
)
def test_concrete_faults_raise(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        toy(*arguments, **options)


def test_int8_needs_its_scale():
    pool = np.ones((1, 2, 1, 1), np.int8)
    with pytest.raises(TypeError, match="value_pages is int8, which needs value_scale"):
        jaxops.paged_attention(np.ones((1, 1, 1, 1)), pool, pool, [[0]], [1], key_scale=1.0)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("sizes", [(0, 1, 3, 2), (2, 0, 3, 2), (2, 1, 0, 2), (2, 1, 3, 0)])
def test_an_empty_axis(sizes, packed):
    batch, queries, pool, width = sizes
    rows = (batch * queries,) if packed else (batch, queries)
    pages, table = np.ones((pool, 4, 1, 2), np.float32), np.zeros((batch, width), int)
    starts = np.arange(batch + 1) * queries if packed else None
    out = jaxops.paged_attention(
        np.ones((*rows, 2, 2)), pages, pages, table, np.zeros(batch, int), query_starts=starts
    )
    np.testing.assert_array_equal(out, np.zeros((*rows, 2, 2), np.float32), strict=True)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("vmap", "grad") else pytest.mark.slow)
        for name in TRANSFORMATIONS
    ],
)
def test_transformations_with_a_shared_page(name, rng):
    table, lengths = np.array([[3, 1, 0], [3, 2, -1]]), np.array([11, 6])

    def ours(query, keys, scale, values):
        packed = {"query_starts": [0, 2, 4], "key_scale": scale}
        return jaxops.paged_attention(query, keys, values, table, lengths, **packed)

    def expected(query, keys, scale, values):
        cache = (x[table].reshape(2, 12, 1, 4) for x in (keys * scale[..., None], values))
        options = {"is_causal": True, "query_offset": lengths - 2}
        return oracle.attention(query.reshape(2, 2, 2, 4), *cache, **options).reshape(query.shape)

    shapes = [(4, 2, 4), (4, 4, 1, 4), (4, 4, 1), (4, 4, 1, 4)]
    check_transformation(name, ours, expected, *(rng.normal(size=x).astype("f") for x in shapes))


def test_nan_where_no_query_looks_reaches_no_gradient(rng):
    (*arrays, table, lengths), scales, _ = Case((40, 9), 2, scale_shape=PER_VECTOR).draw(rng)

    def loss(arrays, scales):
        return jnp.sin(jaxops.paged_attention(*arrays, table, lengths, **scales)).sum()

    gradient = jax.jit(jax.grad(loss, (0, 1)))
    assert_close(gradient(arrays, scales), gradient(*jax.tree.map(np.nan_to_num, (arrays, scales))))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float8_e4m3fn"])
@pytest.mark.parametrize("packed", [False, True])
@tiled
def test_a_step_neither_copies_nor_widens_its_pools(dtype, packed):
    shaped = jax.ShapeDtypeStruct

    def step(pools, query, table, lengths, slots):
        new = query.reshape(-1, 32, 64)[:, :8].astype(dtype)
        with jaxops.use_implementation(None):  # Only a kernel writes float8 in place.
            pools = [jaxops.write_pages(x, new, slots) for x in pools]
        options = {
            "query_starts": table[0, :17] if packed else None,
            "key_scale": 2,
            "value_scale": 2,
        }
        return pools, jaxops.paged_attention(query, *pools, table, lengths, **options)

    rows = (256,) if packed else (16, 1)
    integers = (shaped(x, jnp.int32) for x in ((16, 2048), (16,), rows[:1]))
    arguments = [shaped((19200, 16, 8, 64), dtype)] * 2, shaped((*rows, 32, 64), "f"), *integers
    compiled = jax.jit(step, donate_argnums=0).lower(*arguments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 32 * MIB


@tiled
def test_temporaries_do_not_grow_with_the_table():
    def used(width):
        pool = jax.ShapeDtypeStruct((64, 16, 2, 32), jnp.float32)
        table = jax.ShapeDtypeStruct((4, width), jnp.int32)
        query, lengths = np.ones((4, 1, 4, 32), np.float32), np.ones(4, np.int32)
        return temporaries(jaxops.paged_attention, query, pool, pool, table, lengths)

    # The table itself may be copied, but nothing is made for each of its 16 keys an entry.
    assert used(2**16) - used(2**10) <= 2 * 4 * 4 * 2**16
