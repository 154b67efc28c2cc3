"""A kernel is the default only once its probes have passed. The interpreter plays the GPU."""

import importlib
import pathlib
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
import pallas_kernels
from jaxops import __main__ as command_line
from jaxops import cpu_probes, probes
from jaxops.core import device, selection, verdict
from pallas_kernels import softmax as kernels
from tests.pallas import compiling

pytestmark = [pytest.mark.every_jax, pytest.mark.filterwarnings("error:jaxops uses XLA")]

LARGE = jax.ShapeDtypeStruct((64, 4096), jnp.float32)
PROBE = probes.Probe("tiny", jaxops.softmax, [(4, 64)], "float32", gradients=False)


def new_process():
    verdict._failure.cache_clear()
    jax.clear_caches()


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """Attaches a GPU. Gives a list of the families whose probes ran at a first use."""
    ran, first_failure = [], probes.first_failure

    def interpreted(family):
        ran.append(family)
        with jaxops.interpret_kernels():
            return first_failure(family)

    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(tmp_path / "verdicts"))
    monkeypatch.setattr(device, "attached_gpu", lambda: jax.devices()[0])
    monkeypatch.setattr(probes, "first_failure", interpreted)
    monkeypatch.setattr(probes, "families", lambda: {"softmax": lambda: [PROBE]})
    monkeypatch.setattr(cpu_probes, "families", dict)
    new_process()
    with jaxops.interpret_kernels():
        yield ran
    new_process()


def plant_fault(monkeypatch):
    right = kernels._probability
    monkeypatch.setattr(kernels, "_probability", lambda values: right(values) * 1.01)


def choice(x=LARGE, **options):
    return jaxops.explain(jaxops.softmax, x, **options)[0]


def reason():
    with pytest.warns(UserWarning, match="python -m jaxops check"):
        found = choice()
    assert found.implementation == "llvm"  # The next in the table, on the CPU that is here.
    return found.passed_over["pallas"]


def test_probes_run_once_for_a_machine_and_only_when_needed(runs, monkeypatch):
    assert choice(np.ones((4, 64), np.float32)).implementation == "xla"
    assert choice(implementation="pallas").implementation == "pallas"
    assert runs == []
    for _ in range(2):
        assert choice().implementation == "pallas"
        new_process()
    assert runs == ["softmax"]
    updated = device.describe(jax.devices()[0]) | {"driver": "a newer one"}
    monkeypatch.setattr(device, "describe", lambda _: updated)
    assert choice().implementation == "pallas"
    assert len(runs) == 2


def test_a_wrong_kernel_is_not_the_default_until_check_passes(runs, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        plant_fault(patch)
        # The probes run in the middle of this trace, and must not feel its settings.
        with pytest.warns(UserWarning, match="kernels failed"), jax.transfer_guard("disallow"):
            step = jax.jit(jax.vmap(jaxops.softmax)).lower(np.ones((1, *LARGE.shape), "f"))
        assert "error 1.0e-02" in choice().passed_over["pallas"]  # With no second warning.
        np.testing.assert_array_equal(step.compile()(np.ones((1, *LARGE.shape), "f")), 1 / 4096)
        assert choice(implementation="pallas").implementation == "pallas"
        assert command_line.main(["check"]) == 1
        assert "pallas  error 1.0e-02  MISMATCH" in capsys.readouterr().out
    new_process()
    assert "tiny, float32" in reason()
    assert command_line.main(["check"]) == 0
    new_process()
    assert choice().implementation == "pallas"
    assert len(runs) == 1


@pytest.mark.parametrize(("message", "count"), [("ptxas failed", 1), ("RESOURCE_EXHAUSTED", 2)])
def test_an_error_is_kept_unless_it_is_lack_of_memory(message, count, runs, monkeypatch):
    def broken(_):
        raise RuntimeError(message)

    monkeypatch.setattr(kernels, "forward", broken)
    for _ in range(2):
        assert f"RuntimeError: {message}" in reason()
        new_process()
    assert len(runs) == count


def test_probes_that_never_ended_have_failed(runs):
    def killed():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        verdict.renew("softmax", killed)
    assert "hung" in reason()
    assert runs == []


def test_probes_that_are_running_elsewhere_are_awaited(runs):
    started, finish = threading.Event(), threading.Event()

    def slow():
        started.set()
        finish.wait()

    threading.Thread(target=verdict.renew, args=("softmax", slow)).start()
    started.wait()
    threading.Timer(0.5, finish.set).start()
    assert choice().implementation == "pallas"
    assert runs == []


def test_a_damaged_or_unwritable_verdict_is_found_again(runs, monkeypatch, tmp_path):
    verdict.renew("softmax", lambda: "a failure")
    [path] = (tmp_path / "verdicts").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    assert choice().implementation == "pallas"
    monkeypatch.setenv("JAXOPS_CACHE_DIR", str(path / "below a file"))
    verdict._failure.cache_clear()
    assert choice().implementation == choice().implementation == "pallas"
    assert len(runs) == 2


@pytest.mark.usefixtures("runs")
def test_several_hosts_raise(monkeypatch):
    verdict.renew("softmax", lambda: "a failure")
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="JAXOPS_IMPLEMENTATION=xla on every host"):
            choice()


@pytest.mark.usefixtures("compile_for")
def test_a_gpu_that_is_not_there_needs_no_verdict(monkeypatch):
    # Here the CPU stands for another GPU, which is attached.
    monkeypatch.setattr(device, "backends", lambda: {"cuda": None})
    monkeypatch.setattr(jax, "local_devices", lambda backend: jax.devices())
    assert device.attached_gpu() is jax.devices()[0]
    with compiling.on_host_of("H100"):
        assert device.attached_gpu() is None
        assert choice().implementation == "pallas"


def test_every_kernel_has_probes_that_reach_it(monkeypatch):
    calls = []

    def refuse(request, backend, arrays, _):
        """Notes the call, and leaves it to the reference, which is quick to trace."""
        if backend.name == "pallas":
            target = selection.guess_target(arrays)
            calls.append(request.bind("pallas", request.op.passes("pallas"), arrays, target))
        return None if backend.name == "reference" else "refused"

    monkeypatch.setattr(selection, "_standing_reason", refuse)
    for family, own in probes.families().items():
        for probe in own():
            with jaxops.interpret_kernels():
                probes.choice(probe)
            assert family in calls[-1].families
    assert {name for call in calls for name in call.families} == set(probes.families())
    root = pathlib.Path(pallas_kernels.__file__).parent
    sources = [x for x in root.rglob("*.py") if "\ndef forward(" in x.read_text()]
    names = (".".join(x.relative_to(root.parent).with_suffix("").parts) for x in sources)
    assert set(map(type, calls)) == {importlib.import_module(name).Call for name in names}
