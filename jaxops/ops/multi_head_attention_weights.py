"""The path by which pickles of version 0.1 name this class."""

from jaxops.ops.attention.multi_head_weights import MultiHeadAttnWeights

__all__ = ["MultiHeadAttnWeights"]
