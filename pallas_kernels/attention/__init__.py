"""Flash attention. docs/kernels.md describes the design.

`passes` is the way in. `forward_kernel` and `backward_kernels` say what a block computes, and leave
how it moves and multiplies tiles to an engine: `hopper` or `mma`.
"""

from pallas_kernels.attention.passes import Arguments as Call
from pallas_kernels.attention.passes import backward, drawback, forward, refusal

__all__ = ["Call", "backward", "drawback", "forward", "refusal"]
