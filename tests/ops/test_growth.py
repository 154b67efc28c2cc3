"""An op's temporaries, and its gradient's, grow no faster than its operands and results."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.ports import mxnet

# Tiles and blocks grow up to a limit, which the usual sizes may not have reached.
SLACK = 2**24


def lstm(x, w, h):
    return jaxops.lstm(x, jaxops.LSTMWeights(*(a.reshape(len(a), -1) for a in (w, h))))


def gru(x, w, h):
    return jaxops.gru(x, jaxops.GRUWeights(*(a.reshape(len(a), -1) for a in (w, h))))


def flex(*arrays):
    return jaxops.flex_attention(*arrays, score_mod=lambda score, b, h, q, k: score / (1 + h))


def paged(query, pool, table, lengths):
    pool = pool.reshape(-1, 16, *pool.shape[-2:])
    return jaxops.paged_attention(query[:, None], pool, pool, table, lengths)


def over_examples(op, shared):
    return lambda *xs: jax.vmap(op, [None if i in shared else 0 for i in range(len(xs))])(*xs)


ROWS = {"r": 512, "c": 2048}
HEADS = {"b": 2, "t": 512, "s": 512, "n": 4, "h": 32}
STEPS = {"b": 16, "t": 100, "i": 64, "d": 64}
# The op, its operands' axes, and their usual sizes. An operand that starts with # is of integers.
CASES = {
    **{
        name: (functools.partial(getattr(jaxops, name), axis=-1), "rc", ROWS)
        for name in (
            *("sum", "prod", "mean", "max", "var", "vector_norm", "argmax", "count_nonzero"),
            *("softmax", "logsumexp", "layer_norm", "rms_norm", "cumulative_sum", "sort"),
        )
    },
    "top_k": (functools.partial(jaxops.top_k, k=20), "rc", ROWS),
    "quantize": (functools.partial(jaxops.quantize, dtype=jnp.int8), "rc", ROWS),
    "sample": (functools.partial(jaxops.sample, jax.random.key(0), top_p=0.9), "rc", ROWS),
    "segment_reduce": (
        lambda x, ids, like: jaxops.segment_reduce(x, ids, "avg", num_segments=len(like)),
        "rc #r g",
        {"r": 4096, "c": 128, "g": 512},
    ),
    "linear": (jaxops.linear, "ri oi", {"r": 8, "i": 576, "o": 1536}),
    "expert_linear": (jaxops.expert_linear, "ri eoi #r", {"r": 256, "e": 8, "i": 256, "o": 512}),
    "cross_entropy": (jaxops.cross_entropy, "rc #r", ROWS),
    "linear_cross_entropy": (jaxops.linear_cross_entropy, "ri ci #r", ROWS | {"i": 64}),
    "mapped linear_cross_entropy": (
        over_examples(jaxops.linear_cross_entropy, [1]),
        "bti ci #bt",
        {"b": 16, "t": 8, "i": 256, "c": 4096},
    ),
    "attention": (jaxops.dot_product_attention, "btnh bsnh bsnh", HEADS),
    "flex_attention": (flex, "btnh bsnh bsnh", HEADS),
    "paged_attention": (paged, "bnh bpknh #bp #b", {"b": 8, "p": 32, "k": 16, "n": 4, "h": 32}),
    "linear_attention": (
        lambda q, v, g: jaxops.linear_attention(q, q, v, log_decay=g, beta=g),
        "btnh btnv btn",
        HEADS | {"v": 32},
    ),
    "rope": (jaxops.rope, "btnh #t", HEADS),
    "update_cache": (jaxops.update_cache, "bsnh btnh #b", HEADS | {"t": 8}),
    "sliding_window": (
        lambda q, k, dilation: mxnet.sldwin_atten_score(q, k, dilation, w=32, symmetric=True),
        "btnh btnh #n",
        HEADS,
    ),
    "lstm": (lstm, "bti i4d d4d", STEPS),
    "gru": (gru, "bti i3d d3d", STEPS),
    "mapped lstm": (
        over_examples(lstm, [1, 2]),
        "bti i4d d4d",
        STEPS | {"t": 4, "i": 512, "d": 512},
    ),
    "crf": (jaxops.crf_log_likelihood, "btd #bt dd", STEPS),
    "crf_decode": (jaxops.crf_decode, "btd dd", STEPS),
    "ctc_loss": (jaxops.ctc_loss, "btd #bu", STEPS | {"t": 400, "u": 30}),
}
# These size the table of a dynamic program, which is part of the job but no operand.
TABLES = {("ctc_loss", "u")}


def size_of(tree):
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in jax.tree.leaves(tree))


def measure(op, operands, sizes):
    """Returns the bytes of the job, and of the temporaries of the op and of its gradient."""
    arrays = [
        jax.ShapeDtypeStruct([int(sizes.get(a, a)) for a in axes.lstrip("#")], "fi"["#" in axes])
        for axes in operands.split()
    ]

    def floats(tree):
        return [x for x in jax.tree.leaves(tree) if x.dtype == jnp.float32]

    def gradients(*arrays):
        results, pull = jax.vjp(lambda *xs: floats(op(*xs)), *arrays)
        return floats(pull(results))

    results = jax.eval_shape(op, *arrays)
    options = {"xla_backend_optimization_level": 0}  # It has no bearing on buffers.
    programs = [
        jax.jit(f, compiler_options=options).lower(*arrays).compile()
        for f in ([op, gradients] if floats(results) else [op])
    ]
    used = np.array([p.memory_analysis().temp_size_in_bytes for p in programs])
    return size_of((arrays, results)), used


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_ten_times_the_size_along_each_axis(name):
    op, operands, sizes = CASES[name]
    job, usual = measure(op, operands, sizes)
    for axis in sorted(sizes.keys() & set(operands)):
        larger_job, used = measure(op, operands, sizes | {axis: 10 * sizes[axis]})
        growth = 10 if (name, axis) in TABLES else larger_job / job
        # A few copies of the job are fair at any size, even if they were absent at the usual one.
        allowed = 1.25 * growth * usual + 4 * larger_job + SLACK
        assert (used <= allowed).all(), (axis, usual, used)
