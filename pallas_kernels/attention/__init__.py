"""Flash attention. docs/kernels.md describes the design.

`dot_product` and `paged` are the entry points. `forward_kernel` and `backward_kernels` say what a
block computes, and leave how it moves and multiplies tiles to an engine: `hopper` or `mma`.
"""
