"""Fast, exact operators for JAX: attention, losses, reductions, sorts and sequences."""

from jaxops import array_api, enums, equinox, flax, ports
from jaxops.core.device import interpret_kernels
from jaxops.core.explain import Choice, Explanation, explain
from jaxops.core.preference import use_implementation
from jaxops.enums import to_kernel_type
from jaxops.lookup import get_kernel, list_kernels
from jaxops.ops.attention.block_mask import BlockMask, create_block_mask
from jaxops.ops.attention.cache import update_cache, write_pages
from jaxops.ops.attention.canonical import AttentionResult
from jaxops.ops.attention.dot_product import dot_product_attention
from jaxops.ops.attention.flex import flex_attention
from jaxops.ops.attention.linear import LinearAttentionResult, linear_attention
from jaxops.ops.attention.merge import merge_attention
from jaxops.ops.attention.multi_head import multi_head_attention
from jaxops.ops.attention.multi_head_weights import MultiHeadAttnWeights
from jaxops.ops.attention.paged import paged_attention
from jaxops.ops.attention.ring import ring_attention
from jaxops.ops.attention.rope import rope
from jaxops.ops.crf import (
    CRFDecodeResult,
    crf_decode,
    crf_log_likelihood,
    crf_log_partition,
    crf_marginals,
)
from jaxops.ops.ctc import CTCAlignResult, CTCDecodeResult, ctc_align, ctc_decode, ctc_loss
from jaxops.ops.cumulative_sum import cumulative_sum
from jaxops.ops.experts import expert_linear, ragged_dot
from jaxops.ops.linear import linear
from jaxops.ops.losses import cross_entropy, linear_cross_entropy
from jaxops.ops.normalization import LayerNormResult, layer_norm, rms_norm
from jaxops.ops.order import argsort, sort, top_k
from jaxops.ops.quantize import Quantized, quantize
from jaxops.ops.quantized_weight import QuantizedWeight, quantize_weight
from jaxops.ops.recurrent.layers import GRUResult, LSTMResult, gru, lstm
from jaxops.ops.recurrent.stack import RNNResult, rnn
from jaxops.ops.recurrent.stack_weights import RNNWeights
from jaxops.ops.recurrent.weights import GRUWeights, LSTMWeights
from jaxops.ops.reductions.boolean import all, any, count_nonzero
from jaxops.ops.reductions.extremes import (
    ValuesAndIndices,
    argmax,
    argmin,
    max,
    max_with_index,
    min,
    min_with_index,
)
from jaxops.ops.reductions.reduce_tensor import reduce_tensor
from jaxops.ops.reductions.segments import segment_reduce
from jaxops.ops.reductions.statistics import mean, prod, std, sum, var, vector_norm
from jaxops.ops.rope_frequencies import RopeFrequencies, rope_frequencies
from jaxops.ops.sampling import filter_logits, sample
from jaxops.ops.softmax import log_softmax, logsumexp, softmax
from jaxops.ports.kaldi import plus_eq
from jaxops.ports.mxnet import div_sqrt_dim

__version__ = "0.3.0"

__all__ = [
    "AttentionResult",
    "BlockMask",
    "CRFDecodeResult",
    "CTCAlignResult",
    "CTCDecodeResult",
    "Choice",
    "Explanation",
    "GRUResult",
    "GRUWeights",
    "LSTMResult",
    "LSTMWeights",
    "LayerNormResult",
    "LinearAttentionResult",
    "MultiHeadAttnWeights",
    "Quantized",
    "QuantizedWeight",
    "RNNResult",
    "RNNWeights",
    "RopeFrequencies",
    "ValuesAndIndices",
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "array_api",
    "count_nonzero",
    "create_block_mask",
    "crf_decode",
    "crf_log_likelihood",
    "crf_log_partition",
    "crf_marginals",
    "cross_entropy",
    "ctc_align",
    "ctc_decode",
    "ctc_loss",
    "cumulative_sum",
    "div_sqrt_dim",
    "dot_product_attention",
    "enums",
    "equinox",
    "expert_linear",
    "explain",
    "filter_logits",
    "flax",
    "flex_attention",
    "get_kernel",
    "gru",
    "interpret_kernels",
    "layer_norm",
    "linear",
    "linear_attention",
    "linear_cross_entropy",
    "list_kernels",
    "log_softmax",
    "logsumexp",
    "lstm",
    "max",
    "max_with_index",
    "mean",
    "merge_attention",
    "min",
    "min_with_index",
    "multi_head_attention",
    "paged_attention",
    "plus_eq",
    "ports",
    "prod",
    "quantize",
    "quantize_weight",
    "ragged_dot",
    "reduce_tensor",
    "ring_attention",
    "rms_norm",
    "rnn",
    "rope",
    "rope_frequencies",
    "sample",
    "segment_reduce",
    "softmax",
    "sort",
    "std",
    "sum",
    "to_kernel_type",
    "top_k",
    "update_cache",
    "use_implementation",
    "var",
    "vector_norm",
    "write_pages",
]
