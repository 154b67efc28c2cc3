"""Whole programs, compiled for an H100: what runs around the kernels, and what is copied."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest

import jaxops

MIB = 2**20
POSITION = jax.ShapeDtypeStruct((), jnp.int32)
attend = jaxops.dot_product_attention
causal = functools.partial(attend, is_causal=True)


def arrays(shape, count=1, dtype=jnp.bfloat16):
    return [jax.ShapeDtypeStruct(shape, dtype)] * count


def launches(program):
    entry = program.hlo.split("\nENTRY")[1]
    return len(re.findall(r" (?:fusion|custom-call|copy|while|conditional)\(", entry))


def both_passes(function, query, key, value, d_out):
    out, pull = jax.vjp(function, query, key, value)
    return out, pull(d_out)


def at_position(query, key, value, position):
    return causal(query, key, value, query_offset=position)


def with_dropout(*operands):
    return attend(*operands, dropout_rate=0.1, dropout_key=jax.random.key(0))


def squared_distances(module, a, b):
    return (jaxops if module == "jaxops" else jnp).sum((a[:, None] - b) ** 2, axis=-1)


def test_a_sum_keeps_its_fusion(compile_for):
    operands = [*arrays((4096, 128), dtype="float32"), *arrays((1024, 128), dtype="float32")]
    ours, stock = (
        compile_for("H100", functools.partial(squared_distances, module), *operands)
        for module in ("jaxops", "jnp")
    )
    assert (launches(ours), ours.temporary_bytes) == (launches(stock), stock.temporary_bytes)


@pytest.mark.parametrize(
    ("function", "shape"), [(causal, (2, 4096, 16, 128)), (attend, (32, 197, 12, 64))]
)
def test_attention_launches_little_but_its_kernels(compile_for, function, shape):
    forward = compile_for("H100", function, *arrays(shape, 3))
    assert launches(forward) == len(forward.kernels) == 1
    assert forward.temporary_bytes < MIB
    training = compile_for("H100", functools.partial(both_passes, function), *arrays(shape, 4))
    assert len(training.kernels) == 3
    assert launches(training) <= 6


@pytest.mark.parametrize("batch", [1, 4])
def test_decoding_takes_three_launches(compile_for, batch):
    operands = [*arrays((batch, 1, 32, 128)), *arrays((batch, 32768, 8, 128), 2), POSITION]
    assert launches(compile_for("H100", at_position, *operands)) <= 3


def test_a_chunk_of_a_prompt_reads_a_long_cache_in_place(compile_for):
    operands = [*arrays((1, 200, 32, 128)), *arrays((1, 32768, 32, 128), 2), POSITION]
    program = compile_for("H100", at_position, *operands)
    assert [kernel.name for kernel in program] == ["attention_decode"]
    assert program.temporary_bytes < 32 * MIB  # The values are 256 MiB.
    assert "f32[2,1,32,256,128]" in program.hlo  # Two splits: 256 blocks on 132 multiprocessors.


@pytest.mark.parametrize("gpu", ["H100", "A100"])
def test_dropout_runs_in_the_kernels(compile_for, gpu):
    function = functools.partial(both_passes, with_dropout)
    program = compile_for(gpu, function, *arrays((8, 512, 12, 64), 4))
    assert [kernel.spilled_bytes for kernel in program] == [0, 0, 0]
    assert " while(" not in program.hlo


@pytest.mark.parametrize(
    ("function", "shapes", "rest"),
    [
        (causal, [(2, 8192, 16, 64)] * 3, []),
        (functools.partial(both_passes, causal), [(2, 2048, 16, 64)] * 4, []),
        (at_position, [(1, 1, 32, 128), *[(1, 16384, 8, 128)] * 2], [POSITION]),
    ],
    ids=["long", "training", "decoding"],
)
def test_float32_loops_never_wait_for_the_host(compile_for, function, shapes, rest):
    operands = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    hlo = compile_for("H100", function, *operands, *rest).hlo
    assert all("known_trip_count" in loop for loop in re.findall(r" while\(.*", hlo))
    assert " conditional(" not in hlo


@pytest.mark.parametrize(
    ("name", "shape", "reason"),
    [
        ("sum", (4096, 4096), "reads the input once too"),
        ("max", (4096, 4096), "reads the input once too"),
        ("log_softmax", (4096, 4096), "picks a few entries"),
        *[(name, (4, 4096), "small") for name in ("softmax", "rms_norm", "argmax", "vector_norm")],
        *[(name, (64, 4096), None) for name in ("softmax", "rms_norm", "argmax", "vector_norm")],
    ],
)
def test_a_kernel_is_the_default_only_where_it_should_win(name, shape, reason):
    def choice(implementation):
        op = functools.partial(getattr(jaxops, name), axis=-1, implementation=implementation)
        with jaxops.interpret_kernels():
            return jaxops.explain(op, *arrays(shape))[0]

    assert choice("pallas").implementation == "pallas"
    if reason is None:
        assert choice(None).implementation == "pallas"
    else:
        assert reason in choice(None).passed_over["pallas"]
