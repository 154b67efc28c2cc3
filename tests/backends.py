"""Marks that run a test on an op's back ends. The kernels for a GPU have tests of their own."""

import pytest

from jaxops.core.backends import BACKENDS


def on(*names):
    """Runs a test with each as the first choice, which it can read as `implementation`."""
    return pytest.mark.backends(*names)


def on_each(op, reference=True):
    """Does so for every back end of an `Op` that runs on a CPU."""
    present = {*op.implementations, *["reference"] * reference}
    return on(*(n for n, b in BACKENDS.items() if n in present and b.platform in (None, "cpu")))
