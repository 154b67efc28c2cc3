"""Every op is safe to swap into a larger program."""

import pytest

from tests.programs import OPS, check_program


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
@pytest.mark.parametrize("name", OPS)
def test_between_a_producer_and_a_loss(name, dtype):
    check_program(name, dtype)
