"""Calls of attention, each with a GPU on which it is both interpreted and compiled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.ops.attention.cases import make_case, named_cases
from tests.pallas.compiling import GPUS

F16, BF16 = jnp.float16, jnp.bfloat16
# Two blocks of queries and three steps of keys on an H100, so that the pipeline wraps round.
SUITE = named_cases(150, 277, 24, F16)


def _case(*sizes, **options):
    return functools.partial(make_case, *sizes, **options)


_CASES = {
    **{f"H100-{name}": case for name, case in SUITE.items()},
    # Blocks with inner tiles, which are not masked, and with tiles skipped at either end.
    "H100-long_window": _case((), 640, 640, 1, 1, 128, BF16, local_window_size=(300, 0)),
    # Known ranges under `wgmma`, with a block of queries that sees nothing.
    "H100-whole_tiles": _case((), 384, 256, 2, 1, 64, F16, is_causal=True, query_offset=-128),
    # One consumer, and separate kernels for dk and dv.
    "H100-head_256": _case((), 70, 140, 1, 1, 256, F16, value_size=130, scale=-0.05, sinks=True),
    "H100-scale_in_an_array": _case((2,), 70, 140, 2, 1, 24, F16, scale=np.array(0.3, np.float32)),
    "A100-capped_scale_in_an_array": _case(
        (), 70, 70, 1, 1, 24, BF16, scale=np.array(-0.3, np.float32), logits_soft_cap=2.0
    ),
    # Last tiles that slide back, with known ranges that leave some queries and keys out.
    "H100-sliding": _case((), 197, 197, 2, 1, 64, BF16),
    "A100-sliding_window": _case(
        (), 150, 277, 2, 1, 24, F16, local_window_size=(70, 5), query_offset=127, heads_first=True
    ),
    "L4-sliding_blind": _case((), 277, 150, 1, 1, 24, F16, is_causal=True, query_offset=-127),
    # Two streamed biases, of two types, over more steps than there are stages.
    **{
        f"{gpu}-streamed_biases": _case(
            (), 130, 200, 2, 1, 64, F16, bias=(2, 130, 200), mask=(130, 200)
        )
        for gpu in ("H100", "A100")
    },
    "A100-left_padded_offset": SUITE["left_padded_offset"],
    "A100-bias_mask_cap": SUITE["bias_mask_cap"],
    "L4-head_256": _case(
        (), 130, 130, 2, 1, 256, BF16, is_causal=True, heads_first=True, return_residual=True
    ),
    "B200-shared_keys": _case(
        (2,), 70, 200, 1, 1, 7, F16, key_batch=(1,), bias=(2, 1, 1, 1), logits_soft_cap=1000.0
    ),
}
# These are about the forward pass: the backward one is the same for any number of queries.
_DECODING = {
    # Splits, of which one row leaves some idle; a last tile that slides back; a bias by the head.
    "A100-splits": _case(
        (2,),
        1,
        1031,
        6,
        2,
        80,
        F16,
        key_value_seq_lengths=np.array([1030, 70]),
        key_start=np.array([[130], [3]]),
        bias=(1, 6, 1, 1031),
        sinks=True,
        return_residual=True,
    ),
    # More rows than one tile, and a mask with a row for each.
    "RTX PRO 6000-many_rows": _case(
        (1,),
        23,
        601,
        3,
        1,
        128,
        BF16,
        is_causal=True,
        query_offset=np.array([-2]),
        mask=(1, 1, 23, 601),
        heads_first=True,
    ),
    # A few ranges, which the kernel reads one by one, with a gap between them.
    "A100-few_ranges": _case(
        (2,),
        3,
        333,
        8,
        2,
        64,
        F16,
        key_start=np.array([[5, 200, 9]]),
        key_end=np.array([[70, 333, 0]]),
    ),
    "H100-few_ranges_many_rows": _case(
        (), 5, 333, 16, 1, 32, BF16, is_causal=True, query_offset=300
    ),
    "H100-chunk_of_a_prompt": _case(
        (2,), 70, 1130, 2, 1, 16, F16, is_causal=True, query_offset=np.array([1000, 30])
    ),
    "H100-decoding_scale": _case((2,), 1, 300, 4, 2, 64, F16, scale=np.array(0.3, np.float32)),
    "H100-whole_cache": _case((), 2, 1024, 4, 2, 256, F16, value_size=32, scale=0.0),
}
_ON_EVERY_JAX = ("H100-plain", "A100-bias_mask_cap", "H100-whole_cache", "H100-streamed_biases")
# Their kernels differ from those of "H100-left_padded_offset" in the arrays' lengths alone.
_SAME_KERNELS = [f"H100-{x}" for x in ("lengths_residual", "scattered_ranges", "segments")]


def _parameter(name, case):
    gpu, label = name.split("-")
    marks = [pytest.mark.every_jax] if name in _ON_EVERY_JAX else []
    return pytest.param(gpu, case, id="sm{}{}-{}".format(*GPUS[gpu], label), marks=marks)


CASES = [_parameter(*item) for item in _CASES.items()]
DISTINCT_KERNELS = [_parameter(*item) for item in _CASES.items() if item[0] not in _SAME_KERNELS]
DECODING = [_parameter(*item) for item in _DECODING.items()]


def forward(case, *arrays):
    return case.ours("pallas")(*arrays)


def forward_and_backward(case, *arrays):
    """Differentiates every result with respect to all but the bias."""
    named = dict(zip(case.arrays, arrays, strict=True))
    moving = {name: x for name, x in named.items() if name != "bias"}
    results, pull = jax.vjp(lambda xs: forward(case, *(named | xs).values()), moving)
    return pull(results)
