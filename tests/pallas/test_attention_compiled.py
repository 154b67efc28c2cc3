"""The attention kernels, compiled to machine code: what the interpreter cannot see."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import jaxops
from pallas_kernels.attention import hopper, registers, tiles
from tests.pallas import attention_cases, resources
from tests.pallas.compiling import GPUS
from tests.support import TRANSFORMATIONS

TRAINING = ["attention_dkv", "attention_dq", "attention_forward"]


def check_register_pool(kernel):
    """A warpgroup that asks for more registers than its block has to spare waits for ever."""
    if kernel.instructions["USETMAXREG"]:
        assert 3 * kernel.registers >= hopper.PRODUCER_REGISTERS + 2 * hopper.CONSUMER_REGISTERS


@pytest.mark.parametrize(("gpu", "case"), attention_cases.DISTINCT_KERNELS)
def test_what_is_interpreted_compiles(compile_for, gpu, case):
    case = case()
    function = functools.partial(attention_cases.forward_and_backward, case)
    program = compile_for(gpu, function, *case.arrays.values())
    assert len(program.kernels) >= 3
    for kernel in program:
        # ptxas would also say so if it found an accumulator in use while its wgmma runs.
        assert all("spilled" in warning for warning in kernel.warnings)
        check_register_pool(kernel)


@pytest.mark.parametrize(("gpu", "case"), attention_cases.DECODING)
def test_decoding_that_is_interpreted_compiles(compile_for, gpu, case):
    case = case()
    function = functools.partial(attention_cases.forward, case)
    [kernel] = compile_for(gpu, function, *case.arrays.values())
    assert kernel.name == "attention_decode"


@pytest.mark.every_jax
@pytest.mark.parametrize("size", [64, 128])
def test_h100(compile_for, size):
    program = compile_for("H100", *resources.training(size))
    assert [kernel.name for kernel in program] == TRAINING
    for kernel in program:
        assert (kernel.spilled_bytes, kernel.warnings) == (0, ())
        assert all(kernel.instructions[name] for name in ("HGMMA", "UTMALDG", "USETMAXREG"))
        check_register_pool(kernel)
    # Most of a step's 64 exponentials run between the waits for its two products.
    forward = program.kernels[-1].sass
    overlapped = re.search(r"DEPBAR.LE gsb0, 0x1(.*?)DEPBAR.LE gsb0, 0x0", forward, re.DOTALL)[1]
    assert overlapped.count("MUFU.EX2") >= 60


@pytest.mark.parametrize(
    ("gpu", "size"),
    [("A100", 64), ("A100", 128), ("L4", 128), ("B200", 128), ("RTX PRO 6000", 128)],
)
def test_other_gpus(compile_for, gpu, size):
    program = compile_for(gpu, *resources.training(size))
    assert [kernel.name for kernel in program] == TRAINING
    for kernel in program:
        if (gpu, kernel.name) == ("RTX PRO 6000", "attention_dkv"):
            assert kernel.spilled_bytes <= 16  # A few addresses; docs/kernels.md shows it.
        else:
            assert (kernel.spilled_bytes, kernel.warnings) == (0, ())
        assert kernel.instructions["HMMA"]
        assert kernel.instructions["LDGSTS" if GPUS[gpu] < (9, 0) else "UTMALDG"]


@pytest.mark.parametrize("gpu", [pytest.param("H100", marks=pytest.mark.every_jax), "A100"])
def test_decoding_does_not_copy_a_cache_of_any_length(compile_for, gpu):
    function, query, cache, *rest = resources.decoding(96, length=32771)
    program = compile_for(gpu, function, query, cache, *rest)
    [kernel] = program
    assert (kernel.name, kernel.spilled_bytes) == ("attention_decode", 0)
    assert program.temporary_bytes < cache.size * cache.dtype.itemsize / 20


def _scan_checkpoint(*arrays):
    attend = functools.partial(jaxops.dot_product_attention, is_causal=True)
    return TRANSFORMATIONS["scan_checkpoint"](attend, *arrays)


def test_checkpoint_and_a_batch_wider_than_a_grid_axis(compile_for, x64):
    """The interpreter cannot run `checkpoint`."""
    arrays = [jax.ShapeDtypeStruct((70_000, 64, 1, 64), jnp.float16)] * 3
    assert {kernel.name for kernel in compile_for("H100", _scan_checkpoint, *arrays)} == {*TRAINING}


@pytest.mark.parametrize("capability", [*GPUS.values(), (8, 6), (8, 7), (12, 1)])
def test_every_head_size_has_tiles_that_fit(capability):
    kinds, flags = ["forward", "decode", "dq", "dkv"], [False, True]
    for kind, adjusted, slides in itertools.product(kinds, flags, flags):
        wgmma = tiles.uses_wgmma(kind, capability) and not slides
        multiple = tiles.head_multiple(wgmma)
        for sizes in itertools.product(range(multiple, 257, multiple), repeat=2):
            chosen = tiles.choose_tiles(kind, capability, *sizes, adjusted, wgmma)
            assert tiles.fits(chosen, kind, capability, *sizes)


@pytest.mark.every_jax
def test_a_result_lies_in_registers_as_the_left_operand_of_mma_does():
    """The kernels relabel one as the other, which the interpreter takes on trust."""
    shape = (128, 32)

    def places(layout):
        """Returns the warp, lane, register and half that hold each element."""
        tiled, held = layout.tiling.tile_shape(shape), layout.registers_shape(shape)
        indices = np.array([layout.tiling.tile_indices(i) for i in np.ndindex(shape)]).T

        def flat(axes):
            return np.ravel_multi_index(indices[list(axes)], [tiled[axis] for axis in axes])

        register = np.ravel_multi_index(indices, held, mode="clip")
        warp, lane = flat(layout.partitioned_warp_dims), flat(layout.partitioned_lane_dims)
        return warp, lane, register, flat([layout.vector_dim])

    left = plgpu.Layout.MMA_LHS(jnp.dtype(jnp.bfloat16)).to_mgpu()
    np.testing.assert_array_equal(places(registers.TILE.to_mgpu()), places(left))
