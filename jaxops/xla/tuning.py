"""The constants that tune the XLA implementations for a CPU. Other devices use none of them.

A step is one iteration of an implementation's loop. In attention, a tile is the queries in a step,
and a chunk is the keys.
"""

import functools
import math
from pathlib import Path

import jax

from jaxops.core import cpu

# The machine.

# Before jax 0.11, XLA converts a whole bfloat16 array to gather from it or scatter into it.
XLA_INDEXES_BFLOAT16 = jax.__version_info__ >= (0, 11)


@functools.cache
def has_bfloat16() -> bool:
    """Tells whether the CPU has bfloat16 multiplies. If not, widening each tile first is faster."""
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def for_all_cores(work: int) -> int:
    """Scales a per-step amount of work from two cores, as the constants assume, to this machine.

    XLA parallelizes only within a step, and each core adds cache. The cap of 32 bounds the
    temporary memory.
    """
    return work * min(max(cpu.cores() // 2, 1), 32)


# Attention.

# A step's logits, and its copies of keys and values, should stay in the last-level cache.
STEP_LOGITS = 2**20
STEP_COPIED = 2**21
# Bounds memory in case XLA materializes a fusion's logits, as it does for some sizes and versions.
FUSED_LOGITS = 2**22
# Copying this many key and value elements takes as long as a step's fixed overhead.
WORTH_A_STEP = 2**17
# The most keys for the fused forward pass. Beyond this, one head's keys do not stay in a core's
# cache from one query to the next.
WIDEST_FORWARD = 2048
# The lower limit when the key range moves with the query, as under a causal mask. The online
# softmax then skips as many keys as the fused pass does, and compiles faster.
WIDEST_SLOPED_FORWARD = 512
# The most keys for the fused backward pass, which recomputes the softmax instead of saving the
# log-sum-exp. That is faster up to 512 keys. At this limit it is up to an eighth slower if the
# output is needed too, and a fifth faster if it is not.
WIDEST_BACKWARD = 1024
# Rows per tile. Each tile copies and packs its keys, which favours long tiles. But a tile wastes
# work on masked logits at the edges of its range, which favours short ones. UNMASKED_TILE applies
# when no key is masked, and LEVEL_TILE when all queries share one range or the range is very long.
# Otherwise SLOPED_TILES gives the rows, by the most keys that a query attends to.
UNMASKED_TILE, LEVEL_TILE = 1024, 512
SLOPED_TILES = {512: 128, 4096: 256}
# Rows per tile under a mask function, which may mask blocks anywhere.
BLOCKED_TILE = 256
# Fewer queries than this do not amortize a tile's copy of the keys, however many heads share them.
SHORTEST_TILE = 128
# A window narrower than NARROW_WINDOW masks much of a normal tile. With at least NARROW_HEADS
# heads, a tile of NARROW_TILE queries still amortizes a step's overhead.
NARROW_WINDOW, NARROW_HEADS, NARROW_TILE = 512, 8, 64
# Keys per chunk: enough to amortize a step's overhead, and few enough for the logits to stay in
# cache.
SHORTEST_CHUNK, LONGEST_CHUNK = 256, 512
# With fewer rows than this, a matmul reuses each key too little to hide the cost of reading it.
DECODING_ROWS = 32
# In-place decoding sums column slices of the cache. LLVM vectorizes slices narrower than
# FEWEST_COLUMNS badly. Each slice is a load stream, and the prefetcher cannot track more than
# MOST_SLICES.
FEWEST_COLUMNS, MOST_SLICES = 32, 8
# In-place decoding writes its partial sums sequentially, so it still pays when they are this many
# times the size of a copy of the keys.
BEGUN_SUMS = 2
# XLA cannot divide a decoding step that reads fewer than SMALL_DECODING_STEP elements evenly among
# its threads. Such steps use chunks of LONG_DECODING_CHUNK keys while that many remain.
SMALL_DECODING_STEP, LONG_DECODING_CHUNK = 2**19, 1024
# For a packed batch, pairs of a tile length and the most queries of a sequence that uses it: for
# decoding, speculative tokens and prefill. Each pair is one more loop to compile.
PAGED_TILES = ((1, 1), (16, 48), (128, math.inf))
# Keys per chunk in paged decoding. A server's sequences are often shorter than the usual chunk, and
# each is processed separately.
PAGED_DECODING_CHUNK = 128

# Reductions.

# Below this many elements, call overhead exceeds the reduction, and the reference compiles faster.
SMALLEST_TUNED = 2**12

# Sliding windows.

# With fewer window slots than this, matmuls gain little, and the sorted copies that they need are
# larger than the scores.
BANDED_SLOTS = 16

# Losses.

# Classes per chunk, and tokens per tile. A chunk of the weight and its gradient stay in cache
# during the loop over tokens. Long tiles amortize packing the chunk, and short ones waste little
# work after the last token that is not ignored.
LOSS_CHUNK, LOSS_TILES = 2048, (512, 64)
