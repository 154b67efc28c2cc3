"""Selecting and sampling, compiled for a GPU that is not there."""

import functools

import jax
import pytest

import jaxops

TOP_K = 'custom_call_target="__gpu$TopK"'


def masked_top_k(x, where):
    return jaxops.top_k(x, 8, where=where)


def sample(logits):
    return jaxops.sample(jax.random.key(0), logits, top_k=10, top_p=0.9)


@pytest.mark.parametrize("masked", [False, True])
def test_top_k_makes_no_copy(masked, compile_for):
    x, where = (jax.ShapeDtypeStruct((64, 131072), dtype) for dtype in ("bfloat16", bool))
    call = (masked_top_k, x, where) if masked else (functools.partial(jaxops.top_k, k=8), x)
    program = compile_for("H100", *call)
    assert program.hlo.count(TOP_K) == (not masked)  # A mask would have to be encoded as NaN.
    assert program.temporary_bytes < x.size


def test_sampling_with_a_known_top_k_needs_no_search(compile_for):
    program = compile_for("H100", sample, jax.ShapeDtypeStruct((64, 131072), "float32"))
    assert program.hlo.count(TOP_K) == 1
    assert " while(" not in program.hlo
