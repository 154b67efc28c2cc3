"""Finds any public op by name."""

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jaxops.core.backends import BACKENDS, Implementation
from jaxops.core.preference import check_implementation
from jaxops.enums import KernelType
from jaxops.enums.paddle import ACTIVATION_NAMES
from jaxops.ops import (
    crf,
    ctc,
    cumulative_sum,
    experts,
    linear,
    losses,
    normalization,
    order,
    quantize,
    quantized_weight,
    sampling,
    softmax,
)
from jaxops.ops.attention import cache, dot_product, flex, merge, multi_head, paged, ring, rope
from jaxops.ops.attention.linear import linear_attention
from jaxops.ops.recurrent import layers, stack
from jaxops.ops.reductions import boolean, extremes, reduce_tensor, segments, statistics
from jaxops.ports import kaldi, mxnet, paddle

_OWN_OPS: tuple[Callable[..., Any], ...] = (
    cache.update_cache,
    cache.write_pages,
    crf.crf_decode,
    crf.crf_log_likelihood,
    crf.crf_log_partition,
    crf.crf_marginals,
    ctc.ctc_align,
    ctc.ctc_decode,
    ctc.ctc_loss,
    cumulative_sum.cumulative_sum,
    dot_product.dot_product_attention,
    experts.expert_linear,
    experts.ragged_dot,
    extremes.argmax,
    extremes.argmin,
    extremes.max,
    extremes.max_with_index,
    extremes.min,
    extremes.min_with_index,
    flex.flex_attention,
    layers.gru,
    layers.lstm,
    linear.linear,
    linear_attention,
    losses.cross_entropy,
    losses.linear_cross_entropy,
    merge.merge_attention,
    multi_head.multi_head_attention,
    normalization.layer_norm,
    normalization.rms_norm,
    order.argsort,
    order.sort,
    order.top_k,
    paged.paged_attention,
    quantize.quantize,
    quantized_weight.quantize_weight,
    reduce_tensor.reduce_tensor,
    ring.ring_attention,
    rope.rope,
    sampling.filter_logits,
    sampling.sample,
    segments.segment_reduce,
    softmax.log_softmax,
    softmax.logsumexp,
    softmax.softmax,
    stack.rnn,
    statistics.mean,
    statistics.prod,
    statistics.std,
    statistics.sum,
    statistics.var,
    statistics.vector_norm,
    boolean.all,
    boolean.any,
    boolean.count_nonzero,
)
# A port's public names are its ops, in lower case, and its classes.
_OPS: Mapping[str, Callable[..., Any]] = {op.__name__: op for op in _OWN_OPS} | {
    name: getattr(port, name)
    for port in (kaldi, mxnet, paddle)
    for name in port.__all__
    if name.islower()
}
# Upstream's other names, in lower case.
_ALIASES: Mapping[str, str] = {
    "cudnnmultiheadattnforward": "multi_head_attention",
    "cudnnreducetensor": "reduce_tensor",
    **{
        prefix + name: name
        for prefix in ("contrib.", "_contrib_", "npx.")
        for name in mxnet.__all__
    },
    **{name: KernelType.string_for(kind) for name, kind in ACTIVATION_NAMES.items()},
    **{f"k{kind.name.lower()}": KernelType.string_for(kind) for kind in KernelType},
    "fusion_lstm": "lstm",
    "fusion_gru": "gru",
    "crf_decoding": "crf_decode",
    "linear_chain_crf": "crf_log_likelihood",
}


def get_kernel(
    name: str | KernelType | int, *, implementation: Implementation | None = None
) -> Callable[..., Any]:
    """Returns the public op called `name`.

    Args:
        name: a name from `list_kernels()` (case-insensitive), a `KernelType`, or an upstream name
            such as "relu" or "cudnnReduceTensor". The op keeps its jaxops signature: Paddle's
            "linear_chain_crf" finds `crf_log_likelihood`, whose result has the opposite sign.
        implementation: binds the op's `implementation` argument. An op without that argument is
            plain JAX with no kernel, and accepts "xla" or "reference".

    Raises:
        ValueError: for an unknown name. The message lists the nearest ones.

    Example:
        >>> jaxops.get_kernel("ArgMax") is jaxops.argmax
        True
        >>> jaxops.get_kernel("relu")(jnp.array([-1.0, 2.0])).tolist()
        [0.0, 2.0]
    """
    check_implementation(implementation)
    key = name.lower() if isinstance(name, str) else KernelType.string_for(KernelType.parse(name))
    key = _ALIASES.get(key, key)
    if key not in _OPS:
        nearest = difflib.get_close_matches(key, _OPS, cutoff=0)
        raise ValueError(
            f"no kernel has the name {name!r}; the nearest are {', '.join(map(repr, nearest))}, "
            "and list_kernels() gives them all"
        )
    op = _OPS[key]
    if implementation is not None and _has_implementations(op):
        return functools.partial(op, implementation=implementation)
    if implementation is not None and BACKENDS[implementation].custom_call:
        raise ValueError(
            f"{key} has no implementation {implementation!r}; leave implementation unset"
        )
    return op


def list_kernels() -> list[str]:
    """Returns the name of every public op, those of the ports included, in alphabetical order.

    Example:
        >>> {"softmax", "lstm", "vrelu"} <= set(jaxops.list_kernels())
        True
    """
    return sorted(_OPS)


def _has_implementations(op: Callable[..., Any]) -> bool:
    """Tells whether `op` takes `implementation`, by name or among attention's `**options`."""
    parameters = inspect.signature(op).parameters.values()
    return any(p.name == "implementation" or p.kind is p.VAR_KEYWORD for p in parameters)
