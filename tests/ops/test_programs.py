"""Every op is safe to swap into a larger program."""

import pytest

from tests.programs import HELPERS, OPS, check_program


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_between_a_producer_and_a_loss(name):
    check_program(name, "bfloat16")


def in_every_helper(op):
    for helper in HELPERS.values():
        op = helper(op)
    return op


@pytest.mark.slow
@pytest.mark.parametrize("name", OPS)
def test_inside_a_helper_with_its_own_jit_checkpoint_and_scan(name):
    check_program(name, "float32", helper=in_every_helper)
