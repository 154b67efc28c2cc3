"""The reduction, softmax and norm kernels, compiled: what the interpreter cannot see."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from pallas_kernels.gpus import limits
from pallas_kernels.skeleton import plan as plans
from pallas_kernels.skeleton.space import space_of
from tests.pallas.compiling import GPUS
from tests.pallas.slice_cases import CASES, LARGE, Case, call


def names(program):
    """Returns the kernels' names, once sure that none spills or draws a warning."""
    assert [
        (k.name, k.spilled_bytes, k.warnings) for k in program if k.spilled_bytes or k.warnings
    ] == []
    return [kernel.name for kernel in program]


@pytest.mark.parametrize(("gpu", "name"), list(zip(itertools.cycle(GPUS), CASES)))
def test_what_is_interpreted_compiles(compile_for, gpu, name):
    case = CASES[name]
    assert names(compile_for(gpu, *call("max_with_index", case))) == ["max_with_index"]
    for op in ("softmax", "layer_norm"):
        assert {op, f"{op}_backward"} <= set(names(compile_for(gpu, *call(op, case))))


@pytest.mark.every_jax
@pytest.mark.parametrize(("op", "case"), LARGE)
def test_aligned_rows_move_16_bytes_at_a_time(compile_for, op, case):
    program = compile_for("H100", *call(op, case))
    assert names(program)
    for kernel in program:
        counts = kernel.instructions
        # The few narrow loads fetch the statistics of a slice.
        assert counts["LD.E.128"] >= 4
        assert counts["LD"] - counts["LD.E.128"] <= 12
        assert not any(counts[atomic] for atomic in ("ATOM", "ATOMG", "RED", "REDG"))


@pytest.mark.parametrize("gpu", GPUS)
def test_the_longest_rows_in_registers_do_not_spill(compile_for, gpu):
    program = compile_for(gpu, *call("layer_norm", Case((4097, 8184), (1,), "bfloat16")))
    assert names(program) == ["layer_norm", "layer_norm_backward"]


@pytest.mark.parametrize("gpu", ["H100", "L4"])
def test_a_row_is_read_once_if_it_fits_in_shared_memory(compile_for, gpu):
    fits = (limits(GPUS[gpu]).shared_memory - 8 * 1024) // 4 // 512 * 512
    softmax = functools.partial(jaxops.softmax, implementation="pallas")
    for length, kernels in (fits, ["softmax"]), (fits + 4, ["softmax", "softmax_statistics"]):
        x = jax.ShapeDtypeStruct((4096, length), jnp.float32)
        assert names(compile_for(gpu, softmax, x)) == kernels


@pytest.mark.every_jax
@pytest.mark.parametrize("mask_shape", [(2, 1, 40), (1, 6, 1), (2, 1, 1), (2, 6, 40)])
def test_masks_compile_with_64_bit_types(compile_for, x64, mask_shape):
    where = np.random.default_rng(0).random(mask_shape) < 0.5
    for op, axis in ("min_with_index", 1), ("logsumexp", 2):
        assert names(compile_for("H100", *call(op, Case((2, 6, 40), (axis,)), where)))


def _preferring_the_kernel(op, x):
    with jaxops.use_implementation("pallas"):
        return jaxops.reduce_tensor(x, op, axis=1)


@pytest.mark.parametrize("op", ["add", "avg", "mul", "mul_no_zeros", "amax", "norm1", "norm2"])
def test_each_combining_step_compiles(compile_for, op):
    function = functools.partial(_preferring_the_kernel, op)
    program = compile_for("A100", function, jax.ShapeDtypeStruct((2, 20_004), jnp.float32))
    refused = op.startswith("mul") and jax.__version_info__ < (0, 12)
    assert len(names(program)) == (not refused)


def _per_token_gradients(x, scale):
    norm = jax.checkpoint(
        lambda x, scale: jnp.sin(jaxops.rms_norm(x, scale, implementation="pallas")).sum()
    )
    return jax.vmap(jax.vmap(jax.grad(norm, (0, 1)), (0, None)), (0, None))(x, scale)


def test_vmap_over_more_examples_than_a_grid_axis_holds(compile_for):
    x, scale = (jax.ShapeDtypeStruct(s, jnp.float32) for s in ((70_000, 3, 64), (64,)))
    program = compile_for("H100", _per_token_gradients, x, scale)
    assert names(program) == ["rms_norm", "rms_norm_backward"]


@settings(max_examples=300)
@given(
    st.lists(st.integers(1, 40) | st.integers(1, 2**15), min_size=3, max_size=3),
    st.sampled_from([2, 4]),
    st.sampled_from(list(GPUS.values())),
)
def test_every_plan_is_aligned_and_covers_its_space(shape, itemsize, capability):
    space, gpu = space_of([tuple(shape)], (1,)), limits(capability)
    candidates = [plans.in_registers(space, itemsize), plans.split(space, itemsize, gpu)]
    candidates = [plan for plan in candidates if plan]
    for plan in candidates + [plans.summing(plan, gpu) for plan in candidates]:
        # A GPU faults on a vector that is not aligned to its size.
        assert space.shape[-1] % plan.threads.vector == 0
        assert math.prod(plan.threads.lanes + plan.threads.warps) <= 128
        assert plan.step <= plan.length
        assert plan.width <= plan.slices
        # The last chunk falls to the last block, and no block is left without a tile.
        assert (plan.chunks - 1) // plan.block_chunks == plan.splits - 1
        assert (plan.tile_blocks - 1) * plan.block_tiles < plan.slices // plan.width


@pytest.mark.parametrize(
    ("gpu", "length", "dtype"),
    [("H100", 4096, "float32"), ("H100", 50257, "bfloat16"), ("A100", 1300, "int32")],
)
def test_running_totals_compile_to_one_kernel(compile_for, gpu, length, dtype):
    totals = functools.partial(jaxops.cumulative_sum, axis=1)
    program = compile_for(gpu, totals, jax.ShapeDtypeStruct((4097, length), dtype))
    (kernel,) = program
    assert (kernel.name, kernel.spilled_bytes, kernel.warnings) == ("cumulative_sum", 0, ())
    assert program.temporary_bytes == 0
