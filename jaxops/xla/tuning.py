"""Every constant that tunes an XLA form to a CPU, with its reason. Other devices use none."""

import functools
import math
from pathlib import Path

import jax

from jaxops.core import cpu

# The machine.

# An earlier XLA converts all of a bfloat16 array to gather from it or scatter into it.
XLA_INDEXES_BFLOAT16 = jax.__version_info__ >= (0, 11)


@functools.cache
def has_bfloat16() -> bool:
    """Tells whether the CPU multiplies bfloat16. If not, widening each tile first is faster."""
    try:
        return "bf16" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def for_all_cores(work: int) -> int:
    """Scales a step's work, which the constants here give for two cores.

    XLA spreads only a step over its threads, and each core brings its own cache. The limit bounds
    the temporaries.
    """
    return work * min(max(cpu.cores() // 2, 1), 32)


# Attention.

# A step's logits, and its copies of keys and values, should stay in the last-level cache.
STEP_LOGITS = 2**20
STEP_COPIED = 2**21
# Bounds the memory where XLA stores a fusion's logits, as for some sizes and versions.
FUSED_LOGITS = 2**22
# Copying this many keys and values takes as long as the fixed cost of a step.
WORTH_A_STEP = 2**17
# Beyond this many keys, one head's no longer stay in a core's cache from one query to the next.
WIDEST_FORWARD = 2048
# Where the range moves with the query, chunks skip as well as widths do, and compile sooner.
WIDEST_SLOPED_FORWARD = 512
# Against saving the log-sum-exp, taking the softmax again wins on rows of up to 512 keys. At this
# many it costs up to an eighth more if the output is needed too, and a fifth less if it is not.
WIDEST_BACKWARD = 1024
# Each tile copies and packs its keys, which wants long tiles. At the edge of its range it computes
# logits only to hide them, which wants tiles well short of the range. So these are the rows of a
# tile where every query sees every key, where all share a range or it is very long, and otherwise,
# by the most keys that a query sees.
UNMASKED_TILE, LEVEL_TILE = 1024, 512
SLOPED_TILES = {512: 128, 4096: 256}
# The same for a mask function, of which nothing is known but that it may hide blocks.
BLOCKED_TILE = 256
# Fewer queries than this waste a tile's copy of the keys, however many heads share them.
SHORTEST_TILE = 128
# A window narrower than this hides much of any tile. With so many heads, a tile of so few queries
# is still worth a step.
NARROW_WINDOW, NARROW_HEADS, NARROW_TILE = 512, 8, 64
# The keys in a chunk: enough to repay a step, and few enough for its logits to stay in cache.
SHORTEST_CHUNK, LONGEST_CHUNK = 256, 512
# With fewer rows than this, a matmul reuses each key too little to hide the cost of reading it.
DECODING_ROWS = 32
# Decoding in place adds slices of the cache. LLVM vectorizes a narrower slice badly, and each is a
# stream of loads, of which more outrun the prefetcher.
FEWEST_COLUMNS, MOST_SLICES = 32, 8
# Its partial sums are written sequentially, so they may be this many times a copy's size.
BEGUN_SUMS = 2
# A step of decoding that reads fewer numbers than this is too small for XLA to share it evenly
# among its threads. It then takes so many keys at a time, for as long as there are that many.
SMALL_DECODING_STEP, LONG_DECODING_CHUNK = 2**19, 1024
# A packed batch's tiles of queries, each with the most queries of a sequence that it serves: for
# decoding, for speculative tokens, and for a prompt. Each is one more loop to compile.
PAGED_TILES = ((1, 1), (16, 48), (128, math.inf))
# A server's sequences are often shorter than the usual chunk, and each takes its own steps.
PAGED_DECODING_CHUNK = 128

# Reductions.

# Below this many elements a call costs more than its reduction, and the formula compiles faster.
SMALLEST_TUNED = 2**12

# Sliding windows.

# With fewer slots a sliding window gains little from matmuls, and the sorted copies that
# they need outweigh the scores.
BANDED_SLOTS = 16

# Losses.

# A chunk of the weight and its gradient stay in cache while the tokens pass. Long tiles of those
# repay packing the chunk, and short ones end soon after the last token that counts.
LOSS_CHUNK, LOSS_TILES = 2048, (512, 64)
