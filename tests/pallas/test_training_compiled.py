"""Score and mask functions, and the cross-entropy, as compiled for a GPU."""

import jax
import pytest

from tests.ops.attention import flex
from tests.pallas import resources, test_flex
from tests.pallas.test_programs_compiled import MIB

KERNELS = {"attention_forward", "attention_dq", "attention_dkv"}


@pytest.mark.parametrize(
    ("gpu", "name", "size"),
    [*(("H100", name, 128) for name in resources.FLEX), ("A100", "T5", 64), ("B200", "ALiBi", 128)],
)
def test_the_functions_compile_into_the_kernels(compile_for, gpu, name, size):
    program = compile_for(gpu, *resources.flex(name, size))
    assert {kernel.name for kernel in program} == KERNELS
    complaints = [(k.name, k.spilled_bytes) for k in program if k.spilled_bytes or k.warnings]
    # docs/kernels.md owns up to this one.
    older = name == "tanh and a mask" and jax.__version_info__ < (0, 12)
    assert complaints in ([], [("attention_dkv", 12)] * older)
    assert "4096,4096]" not in program.hlo


def every_operation(*arrays):
    return flex.with_gradients(flex.fixed(test_flex.every_operation, flex.documents).ours, *arrays)


def test_every_operation_compiles_on_an_h100(compile_for, rng):
    program = compile_for("H100", every_operation, *flex.draw(rng, 140, 270, 64, "float16"))
    assert {kernel.name for kernel in program} == KERNELS


@pytest.mark.parametrize(("gpu", "classes"), [("H100", 49152), ("H100", 50257), ("A100", 151936)])
def test_the_cross_entropy_stores_nothing_but_its_gradient(compile_for, gpu, classes):
    program = compile_for(gpu, *resources.loss(classes))
    assert [kernel.name for kernel in program] == ["cross_entropy", "cross_entropy_backward"]
    assert not any(kernel.spilled_bytes or kernel.warnings for kernel in program)
    assert program.temporary_bytes < MIB
