"""The paged kernel as compiled for each GPU, and the work that the interpreter sees it do."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxops
from pallas_kernels import interpret
from tests.ops.attention.paging import Case
from tests.pallas import resources
from tests.pallas.compiling import GPUS
from tests.pallas.test_programs_compiled import MIB, launches


@pytest.mark.parametrize(
    ("gpu", "size", "stored"),
    [
        *((gpu, 128, jnp.bfloat16) for gpu in GPUS),
        ("H100", 128, jnp.float8_e4m3fn),
        ("H100", 64, jnp.int8),
        ("A100", 128, jnp.int8),
        ("L4", 128, jnp.float8_e5m2),
    ],
)
def test_it_compiles_without_spills_and_copies_no_pool(compile_for, gpu, size, stored):
    program = compile_for(gpu, *resources.paged(size, stored))
    (kernel,) = program
    assert (kernel.name, kernel.spilled_bytes, kernel.warnings) == ("paged_attention", 0, ())
    assert program.temporary_bytes < MIB  # A pool is at least 64 MiB.
    assert launches(program) <= 4


def test_the_largest_heads_fit_the_least_shared_memory(compile_for):
    assert len(compile_for("L4", *resources.paged(256, jnp.int8)).kernels) == 1


def test_a_packed_batch_stores_only_its_results(compile_for):
    program = compile_for("H100", *resources.paged(128, tokens=512))
    assert program.temporary_bytes < 1.1 * 512 * 32 * 128 * 4
    assert " while(" not in program.hlo


def test_an_a100_leaves_float8_to_xla(compile_for):
    program = compile_for("A100", *resources.paged(128, jnp.float8_e4m3fn))
    assert not program.kernels


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_heads_are_sharded_with_no_gather(compile_for, axis_type):
    heads = P(None, None, "device")
    specs = [P(None, "device"), heads, P(), P(), P(), heads]
    call = resources.paged(128, jnp.int8, tokens=64)
    hlo = compile_for("H100", *call, specs=specs, axis_type=axis_type).hlo
    assert "mosaic_gpu" in hlo
    assert not re.findall(r"all-gather|all-to-all|all-reduce", hlo)


@pytest.mark.parametrize(("window", "keys"), [(None, 700 + 33), ((99, 0), 100 + 33)])
def test_decoding_reads_each_visible_key_and_value_once(window, keys, monkeypatch, rng):
    copied, copy = [], interpret._Warpgroup.inline_copy_rows

    def counted(self, source, numbers, buffer):
        if len(self.load(source)) > 2 * 4:  # Not the queries, which each split reads.
            copied.append(np.count_nonzero(numbers >= 0))
        copy(self, source, numbers, buffer)

    monkeypatch.setattr(interpret._Warpgroup, "inline_copy_rows", counted)
    arguments, _, _ = Case((700, 33), heads=(4, 1), dtype="float16").draw(rng)
    with jaxops.interpret_kernels():
        jax.block_until_ready(jaxops.paged_attention(*arguments, local_window_size=window))
    assert sum(copied) == 2 * keys
