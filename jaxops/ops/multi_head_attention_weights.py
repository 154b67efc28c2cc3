"""The import path under which pickles from version 0.1 refer to this class."""

from jaxops.ops.attention.multi_head_weights import MultiHeadAttnWeights

__all__ = ["MultiHeadAttnWeights"]
