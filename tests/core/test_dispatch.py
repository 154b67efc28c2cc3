"""The choice of implementation, `explain`, and the autodiff mechanism."""

import dataclasses
import functools
import inspect
import os
import subprocess
import sys
import types
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import device, dispatch
from jaxops.core.backends import Passes
from jaxops.core.op import Op
from jaxops.enums import DeviceType
from tests.calls import CALLS, draw_call
from tests.support import TRANSFORMATIONS, check_transformation

X = jnp.ones((4, 2, 8))


def takes_implementation(name):
    return "implementation" in inspect.signature(jaxops.get_kernel(name)).parameters


def chosen(function, *arguments):
    return [choice.implementation for choice in jaxops.explain(function, *arguments)]


def test_explain_lists_every_call_even_in_a_cached_jit():
    @jax.jit
    def model(x):
        x = jaxops.dot_product_attention(x, x, x)
        x = jaxops.dot_product_attention(x, x, x)
        return jaxops.softmax(x, implementation="reference")

    model(X)
    for _ in range(2):
        first, second, third = explanation = jaxops.explain(model, X)
        assert first == second
        assert first[:2] == ("dot_product_attention", "llvm")
        assert first.device is DeviceType.CPU_DEVICE
        assert list(third.passed_over) == ["pallas", "llvm", "xla"]
        assert "pallas: the default device is cpu" in str(explanation)


def test_use_implementation_is_part_of_the_cache_key():
    model = jax.jit(lambda x: jaxops.dot_product_attention(x, x, x))
    assert "jaxops_call" in str(model.trace(X).jaxpr)
    with jaxops.use_implementation("reference"):
        assert "jaxops_call" not in str(model.trace(X).jaxpr)
        assert chosen(lambda x: jaxops.softmax(x, implementation="xla"), X) == ["xla"]
        with jaxops.use_implementation(None):
            assert chosen(model, X) == ["llvm"]


def test_a_first_choice_that_refuses_is_passed_over():
    with jaxops.use_implementation("pallas"):
        assert chosen(jaxops.softmax, X) == ["xla"]


def test_bad_names():
    with (
        pytest.raises(ValueError, match="must be one of 'pallas'"),
        jaxops.use_implementation("gpu"),
    ):
        pass
    with pytest.raises(ValueError, match="compute_capability"), jaxops.interpret_kernels("H100"):
        pass


def test_the_environment_sets_the_first_choice():
    code = "import jaxops, numpy; print(jaxops.explain(jaxops.softmax, numpy.ones(2))[0][1])"
    environment = os.environ | {"JAXOPS_IMPLEMENTATION": "reference"}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"reference\n"


def pretend(monkeypatch, capability, version=(0, 12, 1)):
    gpu = types.SimpleNamespace(platform="gpu", device_kind="GPU", compute_capability=capability)
    monkeypatch.setattr(device, "default_device", lambda: gpu)
    monkeypatch.setattr(device, "_warned_of_version", False)
    monkeypatch.setattr(jax, "__version_info__", version)


@pytest.mark.parametrize(
    ("capability", "reason"), [("7.5", "8.0 or more"), ("gfx90a", "not an NVIDIA")]
)
def test_gpus_without_kernels(capability, reason, monkeypatch):
    pretend(monkeypatch, capability)
    assert reason in device.target_gpu()


@pytest.mark.parametrize("version", [(0, 10, 2), (0, 11, 1), (0, 13, 0)])
def test_a_gpu_user_on_another_jax_is_warned_once(version, monkeypatch):
    pretend(monkeypatch, "9.0", version)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reasons = [device.target_gpu() for _ in range(2)]
    assert all("need jax 0.11.2 or 0.12.x" in reason for reason in reasons)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("release", "warns"),
    [("12.8.61", 1), ("release 12.9, V12.9.41", 1), ("12.9.86", 0), ("12.6.85", 0), ("", 0)],
)
def test_a_gpu_user_is_warned_once_of_a_ptxas_that_miscompiles(release, warns, monkeypatch):
    pretend(monkeypatch, "9.0")
    monkeypatch.setattr(device, "_ptxas_release", lambda: release)
    device._check_ptxas.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert device.target_gpu() == device.target_gpu()
    assert ["miscompile" in str(warning.message) for warning in caught] == [True] * warns


def test_kernels_are_told_the_real_number_of_multiprocessors(monkeypatch):
    pretend(monkeypatch, "9.0")
    device.default_device().core_count = 114
    assert device.target_gpu().multiprocessors == 114


def formula(x, w):
    return jnp.sin(x * w).cumsum(-1), jnp.argmax(x, -1)


class ToyCall(NamedTuple):
    x: jax.Array
    w: jax.Array
    wanted: frozenset


def toy_forward(call):
    x, w, _ = call
    # No transformation but `vmap` can see through a loop with no fixed count.
    return jax.lax.while_loop(
        lambda s: s[0], lambda _: (False, formula(x, w)), (True, formula(w * x * 0, w))
    )[1]


def toy_backward(call, outputs, cotangents):
    x, w, _ = call
    inner = jnp.cos(x * w) * jax.lax.cumsum(cotangents[0], 1, reverse=True)
    return {"x": inner * w, "w": (inner * x).sum(0)}


# It adds a tangent, by which a program shows it.
TOY_KERNEL = Passes(
    ToyCall,
    lambda call: formula(jnp.tan(call.x), call.w),
    toy_backward,
    lambda call: "no gradient for w" if "w" in call.wanted else None,
)
TOY = Op(
    formula,
    lambda: ({"x": ("row", None), "w": (None,)}, [("row", None), ("row",)]),
    {"pallas": lambda: TOY_KERNEL, "xla": Passes(ToyCall, toy_forward, toy_backward)},
)


def toy(x, w, implementation=None):
    return dispatch.run(TOY, "toy", {"x": x, "w": w}, implementation)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
def test_an_opaque_lowering_takes_every_transformation(transformation, rng):
    check_transformation(transformation, toy, formula, rng.normal(size=(4, 3)), rng.normal(size=3))


@pytest.mark.parametrize("transformation", ["grad", "vmap_grad", "grad_vmap", "scan_checkpoint"])
def test_reverse_mode_runs_the_backward_pass(transformation):
    text = str(jax.make_jaxpr(lambda *a: TRANSFORMATIONS[transformation](toy, *a))(X[0], X[0, 0]))
    assert "toy_backward" in text


@pytest.mark.slow
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("scanned", [False, True])
def test_third_order_and_reverse_over_forward(scanned, rng):
    x, w = rng.normal(size=(4, 3)), rng.normal(size=3)

    def derivatives(f):
        def line(t):
            if not scanned:
                return jnp.sin(f(t * x, w)[0]).sum()
            # JAX hoists the call on constants out of the loop, and may drop its custom rule.
            step = lambda h, _: (f(h, w)[0] * f(t * x, w)[0] / 9, None)  # noqa: E731
            return jax.lax.scan(step, x, length=2)[0].sum()

        return jax.grad(jax.grad(jax.grad(line)))(0.7), jax.grad(jax.jacfwd(line))(0.7)

    np.testing.assert_allclose(derivatives(toy), derivatives(formula), rtol=1e-11)


@pytest.fixture
def toy_gpu(monkeypatch):
    pretend(monkeypatch, "9.0")
    yield
    jax.clear_caches()


@pytest.mark.usefixtures("toy_gpu")
def test_a_call_traced_for_a_gpu_still_runs_on_the_cpu():
    traced = jax.jit(toy).trace(X[0], X[0, 0])
    assert "stablehlo.tan " in traced.lower(lowering_platforms=("cuda",)).as_text()
    np.testing.assert_array_equal(
        traced.lower().compile()(X[0], X[0, 0])[0], formula(X[0], X[0, 0])[0]
    )


@pytest.mark.usefixtures("toy_gpu")
def test_a_refused_gradient_goes_to_xla_unless_pallas_was_named():
    def gradient(implementation):
        return jax.grad(lambda w: toy(X[0], w, implementation)[0].sum())

    forward, backward = jaxops.explain(gradient(None), X[0, 0])
    assert forward[:2] == ("toy", "pallas")
    assert backward[:2] == ("toy_backward", "xla")
    assert backward.passed_over["pallas"] == "no gradient for w"
    with pytest.raises(ValueError, match="no gradient for w"):
        jaxops.explain(gradient("pallas"), X[0, 0])


@pytest.mark.usefixtures("toy_gpu")
def test_a_backward_pass_needs_none_on_xla():
    op = dataclasses.replace(
        TOY, implementations={"pallas": TOY_KERNEL, "xla": Passes(ToyCall, toy_forward)}
    )
    gradient = jax.grad(lambda x: dispatch.run(op, "toy", {"x": x, "w": X[0, 0]}, None)[0].sum())
    traced = jax.jit(gradient).trace(X[0])
    assert "toy_backward" in str(traced.jaxpr)
    # On the CPU, where that pass cannot run, it is derived from the formula.
    expected = jax.grad(lambda x: formula(x, X[0, 0])[0].sum())(X[0])
    np.testing.assert_allclose(traced.lower().compile()(X[0]), expected, rtol=1e-6)


@pytest.mark.usefixtures("toy_gpu")
def test_an_implementation_refuses_an_option_that_it_does_not_know():
    op = dataclasses.replace(TOY, reference=lambda x, w, shift=0: formula(x + shift, w))

    def run(implementation=None, op=op, **options):
        return dispatch.run(op, "toy", {"x": X[0], "w": X[0, 0]}, implementation, **options)

    (choice,) = jaxops.explain(run, shift=1)
    assert choice.implementation == "reference"
    for name in ("pallas", "xla"):
        assert choice.passed_over[name] == "it does not know the option 'shift'"
    np.testing.assert_array_equal(run(shift=1)[0], formula(X[0] + 1, X[0, 0])[0])
    for name in ("pallas", "xla"):
        with pytest.raises(ValueError, match="does not know the option 'shift'"):
            run(name, shift=1)
    with pytest.raises(ValueError, match="no implementation can take"):
        run(op=TOY, shift=1)
    hinted = dataclasses.replace(TOY, hints=frozenset({"shift"}))
    assert chosen(lambda: (run(shift=None), run(op=hinted, shift=1))) == ["pallas"] * 2


@pytest.mark.parametrize(
    ("op", "shape", "expected"),
    [
        (jaxops.argmax, "64, 512", "llvm"),
        (jaxops.argmax, "4, 4", "reference"),
        (jaxops.argmax, "b, 512", "reference"),
        (jaxops.sum, "64, 512", "reference"),
        (lambda x, **_: jaxops.dot_product_attention(x, x, x), "b, 8, 1, 4", "xla"),
        (lambda x, **_: jaxops.dot_product_attention(x, x, x), "t, 1, 4", "reference"),
        (lambda x, **_: jaxops.dot_product_attention(x, x, x), "0, 1, 4", "reference"),
    ],
)
def test_explain_names_what_runs(op, shape, expected):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), jnp.float32)
    for implementation in (None, "xla"):
        function = functools.partial(op, implementation=implementation)
        runs = "xla" if implementation and expected == "llvm" else expected
        assert chosen(function, x) == [runs]
        assert ("jaxops_call" in str(jax.make_jaxpr(function)(x))) == (runs != "reference")


@pytest.mark.parametrize("name", [name for name in CALLS if takes_implementation(name)])
def test_every_op_with_several_forms_goes_through_dispatch(name, rng):
    op, args, kwargs = draw_call(name, rng)

    def call(implementation):
        return lambda: op(*args, **kwargs, implementation=implementation)

    # These use the reductions too.
    calls = {"filter_logits": 2, "sample": 2, "ctc_loss": 2, "ctc_align": 2}.get(name, 1)
    assert chosen(call("reference")) == ["reference"] * calls
    with pytest.raises(ValueError, match="implementation='pallas' cannot take"):
        call("pallas")()
