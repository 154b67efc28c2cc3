"""One small call of every public op."""

import types

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.ports import kaldi

LENGTHS = np.array([3, 2])
TABLE = np.array([[3, 0], [1, -1]])
PATTERNS = {
    "plus_eq_strided": (kaldi.Pattern(0, (2,), (2,)), kaldi.Pattern(1, (2,), (2,))),
    "plus_eq_ref": (kaldi.Pattern(0, (2,), (2,)), kaldi.Pattern(1, (2,), (2,))),
    "stvector_plus_eq_stvector": (kaldi.Pattern(0, (2,), (2,)), kaldi.Pattern(1, (2,), (2,))),
    "stvector_plus_eq_scalar": (kaldi.Pattern(0, (2,), (2,)), kaldi.Pattern(1, (1,), (0,))),
    "scalar_plus_eq_scalar": (kaldi.Pattern(0, (1,), (0,)), kaldi.Pattern(1, (1,), (0,))),
}
ONE_ARRAY = (
    "sum prod min max mean var std argmin argmax vector_norm max_with_index min_with_index "
    "logsumexp softmax log_softmax vrelu videntity vexp vsigmoid vtanh div_sqrt_dim "
    "sort argsort any all count_nonzero"
)
WINDOW = {"w": 1, "symmetric": True}


def weights(kind, *sizes):
    return lambda: getattr(jaxops, kind).init(jax.random.key(0), *sizes, dtype=jnp.float32)


# Each op's arguments and keywords. A list is the shape of random data, and a function is called.
CALLS = {
    **dict.fromkeys(ONE_ARRAY.split(), ([[2, 3]], {})),
    **dict.fromkeys(["vmul", "vadd", "vaddrelu", "vsub", "plus_eq"], ([[2, 3], [2, 3]], {})),
    **dict.fromkeys(["vscal", "vaddbias"], ([0.1, [2, 3]], {})),
    **dict.fromkeys(["layer_norm", "layernorm"], ([[2, 3], [3], [3]], {})),
    **{name: ([[4], *patterns], {}) for name, patterns in PATTERNS.items()},
    "linear": ([[2, 3], [4, 3], [4]], {}),
    "expert_linear": ([[2, 3], [4, 2, 3], LENGTHS, [4, 2]], {}),
    "ragged_dot": ([[6, 3], [2, 3, 4], LENGTHS], {}),
    "cross_entropy": ([[2, 4], LENGTHS], {"label_smoothing": 0.1, "z_loss": 0.01}),
    "linear_cross_entropy": ([[2, 3], [4, 3], LENGTHS, [4]], {"ignore_index": 2}),
    "rms_norm": ([[2, 3], [3]], {}),
    "reduce_tensor": ([[2, 3], "amax"], {"axis": 0, "indices": 1, "beta": 0.1, "previous": [3]}),
    "dot_product_attention": ([[2, 3, 1, 4]] * 3, {"key_value_seq_lengths": LENGTHS}),
    "flex_attention": (
        [[2, 3, 1, 4]] * 3,
        {
            "score_mod": lambda: lambda score, b, h, q, k: score * (q - k),
            "mask_mod": lambda: lambda b, h, q, k: q >= k,
        },
    ),
    "linear_attention": (
        [[2, 3, 2, 4], [2, 3, 2, 4], [2, 3, 4, 2]],
        {
            "log_decay": -np.ones((2, 3, 4), "f"),
            "beta": [2, 3, 4],
            "initial_state": [2, 4, 4, 2],
            "lengths": LENGTHS,
            "segment_ids": np.array([0, 0, 1]),
        },
    ),
    "multi_head_attention": ([weights("MultiHeadAttnWeights", 4, 2), *[[2, 3, 4]] * 3], {}),
    "update_cache": ([[2, 5, 1, 2], [2, 1, 1, 2], LENGTHS], {}),
    "write_pages": ([[2, 2, 3], [2, 3], LENGTHS], {}),
    "paged_attention": (
        [[2, 1, 2, 4], *[[4, 2, 1, 4]] * 2, TABLE, LENGTHS],
        {"key_scale": [4, 2, 1]},
    ),
    "merge_attention": ([jaxops.AttentionResult([2, 3], [2])] * 2, {}),
    "quantize": ([[2, 3], "int8"], {}),
    "quantize_weight": ([[2, 16], "int8"], {"group_size": 16}),
    "filter_logits": ([[2, 3]], {"temperature": 0.5, "top_k": 3, "top_p": 1.0, "min_p": 0.0}),
    "sample": ([lambda: jax.random.key(0), [2, 3]], {"top_p": 0.9}),
    "rope": ([[2, 1, 4], LENGTHS], {}),
    "lstm": ([[2, 3, 4], weights("LSTMWeights", 4, 2)], {"lengths": LENGTHS}),
    "gru": ([[2, 3, 4], weights("GRUWeights", 4, 2)], {"lengths": LENGTHS}),
    "crf_decode": ([[2, 3, 4], [4, 4]], {"lengths": LENGTHS}),
    "crf_log_likelihood": ([[2, 4], LENGTHS, [4, 4]], {}),
    "crf_marginals": ([[2, 4], [4, 4]], {"mask": LENGTHS > 2}),
    "crf_log_partition": ([[2, 4], [4, 4]], {}),
    "rnn": ([[2, 3, 4], weights("RNNWeights", "lstm", 4, 2)], {"lengths": LENGTHS}),
    **dict.fromkeys(["ctc_loss", "ctc_align"], ([[2, 5, 4], LENGTHS], {"label_lengths": 2})),
    "ctc_decode": ([[2, 3, 4]], {"lengths": LENGTHS}),
    "top_k": ([[2, 3], 2], {}),
    "cumulative_sum": ([[2, 3]], {"axis": 1}),
    "segment_reduce": ([[2, 3], LENGTHS, "norm2"], {"num_segments": 4}),
    "lstmctht": ([[8], [2]], {"peephole": [6]}),
    "lstmc1h1": ([[8]], {}),
    "gruh1": ([[6]], {}),
    "gruhtpart1": ([[6], [2]], {}),
    "gruhtpart2": ([[6], [2]], {}),
    "crfdecoding": ([[3, 2], [4, 2]], {}),
    "interleaved_matmul_selfatt_qk": ([[3, 1, 6]], {"heads": 1}),
    "interleaved_matmul_selfatt_valatt": ([[3, 1, 6], [1, 3, 3]], {"heads": 1}),
    "interleaved_matmul_encdec_qk": ([[2, 1, 2], [3, 1, 4]], {"heads": 1}),
    "interleaved_matmul_encdec_valatt": ([[3, 1, 4], [1, 2, 3]], {"heads": 1}),
    "sldwin_atten_score": ([[2, 3, 1, 2], [2, 3, 1, 2], np.array([1])], WINDOW),
    "sldwin_atten_context": ([[2, 3, 1, 3], [2, 3, 1, 2], np.array([1])], WINDOW),
    "sldwin_atten_mask_like": ([[2, 3, 1, 3], np.array([1]), LENGTHS], WINDOW),
}


def draw_call(name, rng, dtype="float32"):
    """Returns an op, its arguments and its keywords."""

    def build(argument):
        if isinstance(argument, list):
            return rng.standard_normal(argument).astype(dtype)
        if isinstance(argument, jaxops.AttentionResult):
            return jaxops.AttentionResult(*map(build, argument))
        return argument() if isinstance(argument, types.FunctionType) else argument

    args, kwargs = CALLS[name]
    return jaxops.get_kernel(name), [*map(build, args)], {k: build(v) for k, v in kwargs.items()}
