"""The GPU benchmark runs, at tiny sizes in the interpreter, and its sweep compiles."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gpu import __main__ as command
from benchmarks.gpu import attention, sweep
from jaxops.core.device import Gpu


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["benchmarks.gpu", *arguments])
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    command.main()


def test_tiny_run(monkeypatch, capsys):
    run(monkeypatch, "--tiny", "attention", "paging", "training", "sweep")
    printed = capsys.readouterr().out
    assert all(f"| {kind} | 64 |" in printed for kind in sweep.KINDS)
    assert "causal, backward |" in printed
    assert "prefill, int8 |" in printed
    assert "| ALiBi, with gradients |" in printed
    assert "| linear_cross_entropy, with gradients |" in printed
    assert "cuDNN is n/a" not in printed


def test_without_a_gpu_it_says_so(monkeypatch):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(SystemExit, match="--tiny"):
        run(monkeypatch)


@pytest.mark.parametrize("wrong", [1.1, np.nan])
def test_a_wrong_result_stops_it(wrong):
    with pytest.raises(AssertionError, match="off by"):
        attention.check("case", [jnp.array([1, wrong])], [jnp.ones(2)])


def test_the_largest_tiles_of_the_sweep_compile(compile_for):
    largest = max(sweep.candidates("forward", (9, 0), 128), key=lambda x: x.columns * x.stages)
    function = functools.partial(sweep.one_kernel, "forward", Gpu((9, 0), False), largest)
    arrays = [jax.ShapeDtypeStruct(attention.SHAPES[0], jnp.bfloat16)] * 3
    [kernel] = compile_for("H100", function, *arrays)
    assert kernel.shared_memory > 224 * 1024
