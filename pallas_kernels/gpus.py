"""What each generation of NVIDIA GPU offers a kernel. Compiling checks none of these limits."""

from typing import NamedTuple, TypeAlias

Capability: TypeAlias = tuple[int, int]

# A Mosaic GPU "thread" is a warpgroup of this many CUDA threads.
WARPGROUP_SIZE = 128
# Blocks along a grid's last axis, which is CUDA's x, and along each of the two before it.
MAX_GRID_X = 2**31 - 1
MAX_GRID_YZ = 65_535


class Limits(NamedTuple):
    """The resources of one compute capability.

    Attributes:
        shared_memory: the most bytes that one block may ask for.
        multiprocessors: of the generation's usual model. It guides how finely work is split.
        cache: the bytes of second-level cache in that model.
        has_tma: whether asynchronous copies use TMA and barriers, rather than `cp.async`.
        has_wgmma: whether `wgmma` exists. Elsewhere it aborts the compiler.
    """

    shared_memory: int
    multiprocessors: int
    cache: int
    has_tma: bool
    has_wgmma: bool


_KIB, _MIB = 2**10, 2**20
_LIMITS = {
    (8, 0): Limits(163 * _KIB, 108, 40 * _MIB, has_tma=False, has_wgmma=False),  # A100
    (8, 6): Limits(99 * _KIB, 82, 6 * _MIB, has_tma=False, has_wgmma=False),  # A10, RTX 30
    (8, 9): Limits(99 * _KIB, 128, 48 * _MIB, has_tma=False, has_wgmma=False),  # L4, L40, RTX 40
    (9, 0): Limits(227 * _KIB, 132, 50 * _MIB, has_tma=True, has_wgmma=True),  # H100, H200
    (10, 0): Limits(227 * _KIB, 148, 126 * _MIB, has_tma=True, has_wgmma=False),  # B200
    (10, 3): Limits(227 * _KIB, 148, 126 * _MIB, has_tma=True, has_wgmma=False),  # B300
    (12, 0): Limits(99 * _KIB, 188, 96 * _MIB, has_tma=True, has_wgmma=False),  # RTX 50 and PRO
}


def limits(capability: Capability) -> Limits:
    """Returns the limits of a GPU. One that is not listed gets the least of any since 8.0."""
    least = Limits(99 * _KIB, 64, 4 * _MIB, has_tma=capability >= (9, 0), has_wgmma=False)
    return _LIMITS.get(capability, least)
