"""Chooses tile sizes that fit a GPU's registers and shared memory."""

from typing import Literal, NamedTuple, TypeAlias

from pallas_kernels.gpus import Capability, limits

Pass: TypeAlias = Literal["forward", "decode", "dq", "dkv"]

# Beyond this, the output no longer fits a warpgroup's registers.
MAX_HEAD_SIZE = 256
# Barriers, the per-query statistics of the dkv kernel, and Mosaic's 1 KiB alignment.
_BOOKKEEPING_BYTES = 3 * 1024


class Tiles(NamedTuple):
    """How a block divides its work. Rows are queries and columns keys; in dkv, the reverse.

    Attributes:
        rows: that one warpgroup keeps for the whole kernel; a multiple of 64.
        columns: that stream past them in one step.
        stages: steps that are in shared memory, or on their way there, at once.
        consumers: warpgroups that compute. More than one needs `wgmma`.
    """

    rows: int
    columns: int
    stages: int
    consumers: int = 1

    @property
    def block_rows(self) -> int:
        return self.rows * self.consumers

    def cut_to(self, rows: int, columns: int) -> "Tiles":
        """Drops the half of a tile that would hold nothing but padding."""
        tiles = self._replace(rows=64, consumers=1) if rows <= 64 else self
        return tiles._replace(columns=min(tiles.columns, 64)) if columns <= 64 else tiles


def uses_wgmma(kind: Pass, capability: Capability) -> bool:
    """Decoding waits for memory, not for products, so one kernel serves it on every GPU."""
    return kind != "decode" and limits(capability).has_wgmma


def head_multiple(wgmma: bool) -> int:
    """Returns what head sizes are padded to: a row of `wgmma`'s swizzle, or one step of `mma`."""
    return 64 if wgmma else 16


def choose_tiles(
    kind: Pass, capability: Capability, key_size: int, value_size: int, adjusted: bool, wgmma: bool
) -> Tiles:
    """Returns the first of the candidates that fits in shared memory.

    The head sizes are padded ones. `adjusted` tells that an option such as a bias needs registers.
    """
    rule = _wgmma_candidates if wgmma else _mma_candidates
    candidates = rule(kind, max(key_size, value_size), adjusted)
    return next(
        tiles for tiles in candidates if fits(tiles, kind, capability, key_size, value_size)
    )


def fits(tiles: Tiles, kind: Pass, capability: Capability, key_size: int, value_size: int) -> bool:
    """Tells whether a block's 16-bit tiles fit in shared memory."""
    return spare_memory(tiles, kind, capability, key_size, value_size) >= 0


def spare_memory(
    tiles: Tiles, kind: Pass, capability: Capability, key_size: int, value_size: int
) -> int:
    """Returns the bytes of shared memory that those tiles leave."""
    both = key_size + value_size
    resident = key_size if kind in ("forward", "decode") else both
    elements = tiles.block_rows * resident + tiles.stages * tiles.columns * both
    return limits(capability).shared_memory - 2 * elements - _BOOKKEEPING_BYTES


def paged_tiles(capability: Capability, *pools: tuple[int, int]) -> Tiles | None:
    """Takes the head size and the bytes of a number, for the keys and then the values."""
    # Tiles of 8 bits are widened into one more buffer for each head size.
    kept = pools[0][0] + sum({size for size, itemsize in pools if itemsize == 1})
    staged = sum(size * itemsize for size, itemsize in pools)
    room = limits(capability).shared_memory - _BOOKKEEPING_BYTES
    candidates = _mma_candidates("decode", MAX_HEAD_SIZE, adjusted=False)
    fitting = (t for t in candidates if 2 * t.rows * kept + t.stages * t.columns * staged <= room)
    return next(fitting, None)


def _wgmma_candidates(kind: Pass, widest: int, adjusted: bool) -> list[Tiles]:
    # A consumer has 240 registers, and a float32 tile of 64 x n takes n / 2 of them. Wider steps
    # amortize the waits, so each pass takes the widest that leaves ptxas room.
    widest_for_128 = 64 if kind == "dkv" else 128
    columns = 128 if widest <= widest_for_128 and not adjusted else 64
    return [Tiles(64, columns, 2, consumers=2), Tiles(64, columns, 2)]


def _mma_candidates(kind: Pass, widest: int, adjusted: bool) -> list[Tiles]:
    # A thread has 255 registers. Larger tiles than these spill, or crowd out a second block.
    if kind == "decode":
        return [Tiles(64, 64, 2), Tiles(64, 64, 1)]
    if kind == "forward":
        # Each warp reads the whole streamed tile, so more rows mean fewer reads for each product.
        rows = 128 if widest <= 64 and not adjusted else 64
        # One stage, since the key's tile loads while the value's is used, and the other way round.
        # The memory saved lets a second block share the multiprocessor.
        return [Tiles(rows, 64 if widest <= 128 else 32, 1)]
    # Two stages, since a backward step needs all its tiles at once.
    columns = 64 if widest <= 64 else 32
    return [Tiles(64, columns, 2), Tiles(64, columns, 1)]
