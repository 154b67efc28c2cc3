"""The checks bite: each fault planted in a small kernel is caught, and the sound kernel passes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from pallas_kernels.launch import WARPGROUP_AXIS, launch

pytestmark = pytest.mark.every_jax

SWIZZLED = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
MATRIX = np.random.default_rng(0).integers(-4, 4, (64, 64)).astype(np.float16)
SQUARE = MATRIX.astype(np.float32) @ MATRIX.astype(np.float32)
RESULT = jax.ShapeDtypeStruct((64, 64), jnp.float32)


def square_by_wgmma(x, *, fault=None, interpret=True):
    """One warpgroup loads a matrix twice into the same buffer; the other squares the first load."""

    def body(x_ref, out_ref, a, b, full, empty):
        @pl.when(lax.axis_index(WARPGROUP_AXIS) == 0)
        def _():
            plgpu.copy_gmem_to_smem(x_ref, b, full)
            plgpu.barrier_wait(empty)
            plgpu.copy_gmem_to_smem(x_ref, b, full)

        def square(total):
            if fault != "late_wait":
                plgpu.barrier_wait(full)
            plgpu.wgmma(total, a, b)
            if fault == "late_wait":
                plgpu.barrier_wait(full)
            if fault == "overwritten":
                a[...] = jnp.zeros(a.shape, a.dtype)
                plgpu.commit_smem()
            if fault not in ("early_release", "early_read"):
                plgpu.wgmma_wait(0)
            plgpu.barrier_arrive(empty)
            return plgpu.wgmma_accumulator_load(total, wait_n=int(fault == "early_read"))

        @pl.when(lax.axis_index(WARPGROUP_AXIS) == 1)
        def _():
            a[...] = plgpu.load(x_ref, layout=plgpu.Layout.WGMMA, optimized=False)
            if fault != "no_commit":
                plgpu.commit_smem()
            out_ref[...] = pl.run_scoped(square, plgpu.ACC((64, 64), jnp.float32))
            plgpu.barrier_wait(full)

    buffer = plgpu.SMEM((64, 64), x.dtype, transforms=SWIZZLED)
    return launch(
        body,
        name="square",
        out_type=RESULT,
        grid={"block": 1},
        scratch_types=[buffer, buffer, plgpu.Barrier(), plgpu.Barrier()],
        warpgroups=2,
        interpret=interpret,
    )(x)


def square_by_mma(x, *, fault=None, interpret=True):
    def body(x_ref, out_ref, buffer):
        rows = pl.ds(lax.axis_index("block") * 64 + 8 * (fault == "out_of_bounds"), 64)
        plgpu.copy_gmem_to_smem(
            x_ref.at[rows], buffer, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS
        )
        plgpu.wait_gmem_to_smem(int(fault == "late_wait"))
        out_ref[...] = plgpu.mma(
            plgpu.layout_cast(jnp.zeros((64, 64), jnp.float32), plgpu.Layout.MMA_ACC(x.dtype)),
            plgpu.load(buffer, layout=plgpu.Layout.MMA_LHS(x.dtype)),
            plgpu.load(buffer, layout=plgpu.Layout.MMA_RHS(x.dtype)),
        )
        plgpu.wait_gmem_to_smem(0)

    return launch(
        body,
        name="square",
        out_type=RESULT,
        grid={"block": 1},
        scratch_types=[plgpu.SMEM((64, 64), x.dtype, transforms=SWIZZLED)],
        interpret=interpret,
    )(x)


def centre(x, *, blocks=1, interpret=False):
    """Holds all of `x` in one warpgroup's registers. Every block writes the whole output."""

    def body(x_ref, out_ref):
        values = x_ref[...]
        out_ref[...] = values - values.max()

    out_type = jax.ShapeDtypeStruct(x.shape, x.dtype)
    grid = {"block": blocks}
    return launch(body, name="centre", out_type=out_type, grid=grid, interpret=interpret)(x)


def interpreted(kernel, x, **options):
    with jaxops.interpret_kernels():
        return np.asarray(jax.jit(functools.partial(kernel, interpret=True, **options))(x))


@pytest.mark.parametrize(
    "fault", ["late_wait", "no_commit", "early_release", "early_read", "overwritten"]
)
def test_a_race_with_wgmma_is_caught(fault):
    with pytest.raises(Exception, match="RACE DETECTED"):
        interpreted(square_by_wgmma, MATRIX, fault=fault)


def test_a_race_between_blocks_is_caught():
    with pytest.raises(Exception, match="RACE DETECTED"):
        interpreted(centre, np.ones(128, np.float32), blocks=2)


def test_a_read_before_its_copy_is_awaited_gives_nan():
    assert np.isnan(interpreted(square_by_mma, MATRIX, fault="late_wait")).all()


@pytest.mark.parametrize("kernel", [square_by_wgmma, square_by_mma])
def test_a_sound_kernel_passes_after_an_out_of_bounds_read_is_caught(kernel):
    with pytest.raises(Exception, match="Out-of-bounds"):
        interpreted(square_by_mma, MATRIX, fault="out_of_bounds")
    np.testing.assert_array_equal(interpreted(kernel, MATRIX), SQUARE)


def test_a_spill_is_caught(compile_for):
    [small] = compile_for("H100", centre, jax.ShapeDtypeStruct((128 * 8,), jnp.float32))
    [large] = compile_for("H100", centre, jax.ShapeDtypeStruct((128 * 320,), jnp.float32))
    assert small.spilled_bytes == 0 < large.spilled_bytes
    assert small.instructions["STL"] == 0 < large.instructions["STL"]


def test_a_kernel_is_reported_each_time_it_is_compiled(compile_for):
    for _ in range(2):
        [kernel] = compile_for("H100", functools.partial(square_by_wgmma, interpret=False), MATRIX)
        assert kernel.name == "square"
        assert kernel.instructions["HGMMA"] == 4
        assert kernel.shared_memory > 2 * MATRIX.nbytes


def test_a_grid_too_large_for_a_gpu_is_refused():
    with pytest.raises(ValueError, match="too large for a GPU"):
        launch(print, name="wide", out_type=RESULT, grid={"y": 65_536, "x": 1}, interpret=False)()
