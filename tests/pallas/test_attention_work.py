"""The kernels skip what they can, as the interpreter counts it, and start long blocks first."""

import heapq

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from pallas_kernels import interpret
from pallas_kernels.attention import dot_product
from pallas_kernels.attention.band import Band
from pallas_kernels.attention.engine import block_position

LENGTH, SIZE = 384, 64


def attend(*arrays, **options):
    function = jaxops.flex_attention if "mask_mod" in options else jaxops.dot_product_attention
    return function(*arrays, implementation="pallas", **options)


@pytest.fixture
def multiplications(monkeypatch):
    counts, multiply = [], interpret.NUMPY_RULES["mma"]

    def counted(total, a, b):
        counts.append(a.size * b.shape[1])
        return multiply(total, a, b)

    monkeypatch.setitem(interpret.NUMPY_RULES, "mma", counted)
    return counts


def pairs_in_visited_tiles(visible, queries, keys):
    tiles = visible.reshape(LENGTH // queries, queries, LENGTH // keys, keys)
    return tiles.any((1, 3)).sum() * queries * keys


@pytest.mark.parametrize(
    ("options", "sees"),
    [
        ({"is_causal": True}, lambda t, s: s <= t),
        ({"local_window_size": (30, 0)}, lambda t, s: (s <= t) & (s >= t - 30)),
        ({"key_value_seq_lengths": 130}, lambda t, s: s < 130),
        ({"segment_ids": np.arange(LENGTH) // 128}, lambda t, s: s // 128 == t // 128),
        (
            {"mask_mod": lambda b, h, t, s: (t // 128 + s // 128) % 2 == 0},
            lambda t, s: (t // 128 + s // 128) % 2 == 0,
        ),
    ],
    ids=["causal", "window", "padded", "segments", "mask_mod"],
)
# Queries by keys in a tile of the forward, dq and dkv kernels.
@pytest.mark.parametrize(
    ("capability", "tiles"),
    [("9.0", [(128, 128)] * 3), ("8.0", [(128, 64), (64, 64), (64, 64)])],
    ids=["sm90", "sm80"],
)
def test_only_tiles_with_a_visible_pair_are_multiplied(
    capability, tiles, options, sees, multiplications
):
    x = jnp.ones((LENGTH, 1, SIZE), jnp.float16)
    with jaxops.interpret_kernels(capability):
        gradient = jax.grad(lambda *xs: attend(*xs, **options).sum(), (0, 1, 2))
        jax.block_until_ready(jax.jit(gradient)(x, x, x))
    visible = sees(*np.indices((LENGTH, LENGTH)))
    pairs = [pairs_in_visited_tiles(visible, *tile) for tile in tiles]
    assert sum(multiplications) == np.dot(pairs, [2, 3, 4]) * SIZE


@pytest.mark.parametrize("position", [100, 1023])
def test_decoding_reads_the_cache_once_and_only_as_far_as_the_position(position, monkeypatch):
    copied, copy = [], interpret._Warpgroup.on_copy_gmem_to_smem

    def counted(warpgroup, *arguments):
        copy(warpgroup, *arguments)
        copied.append(warpgroup.copies[-1][1].size)

    monkeypatch.setattr(interpret._Warpgroup, "on_copy_gmem_to_smem", counted)
    query, cache = (jnp.ones((*shape, SIZE), jnp.float16) for shape in [(1, 8), (1024, 2)])
    with jaxops.interpret_kernels("8.0"):
        step = jax.jit(lambda p: attend(query, cache, cache, is_causal=True, query_offset=p))
        step(position).block_until_ready()
    assert sum(copied) == 2 * cache[: -(-(position + 1) // 64) * 64].size


@pytest.mark.parametrize("band", [(-50, 1), (-3, 4), (20, 21), (-50, -9), (70, 70), (-50, -60)])
def test_a_band_finds_the_tiles_that_its_matrix_shows(band):
    row, column = np.indices((50, 70))
    matrix = (column >= row + band[0]) & (column < row + band[1])
    for known, visible in [
        (Band(*band, 50, 70), matrix),
        (Band(*band, 50, 70).transposed(), matrix.T),
    ]:
        visible = np.pad(visible, [(0, 0), (0, -known.columns % 8)])
        for first_row in range(0, known.rows, 16):
            tiles = visible[first_row : first_row + 16].reshape(-1, visible.shape[1] // 8, 8)
            first, stop, first_inner, stop_inner = map(int, known.span(first_row, 16, 8))
            assert [*range(first, stop)] == np.flatnonzero(tiles.any((0, 2))).tolist()
            assert [*range(first_inner, stop_inner)] == np.flatnonzero(tiles.all((0, 2))).tolist()


def test_causal_blocks_keep_a_model_of_the_h100_busy_to_the_end():
    x, ranges = jax.ShapeDtypeStruct((1, 4096, 16, 128), jnp.bfloat16), None
    arguments = dot_product.Call(x, x, x, ranges, ranges, 1.0, False, False, False, (9, 0), False)
    _, call = dot_product._gather(arguments._replace(sloped=True))
    grid = (1, 16, 32)
    order = [block_position(i, grid, call.abreast(grid, x, x)) for i in range(16 * 32)]
    assert sorted(order) == list(np.ndindex(grid))
    free_at = [0] * call.multiprocessors
    for *_, index in order:
        heapq.heapreplace(free_at, free_at[0] + 32 - index)
    assert max(free_at) <= 1.05 * np.mean(free_at)
