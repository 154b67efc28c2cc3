"""The package as a whole: its layers, its start-up, its public interface and its command line."""

import ast
import dataclasses
import enum
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxops
from jaxops import __main__ as command_line
from jaxops import probes
from jaxops.core.cpu import target_cpu

ROOT = Path(__file__).parents[1]
SOURCES = sorted([*ROOT.glob("jaxops/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")])
# A module imports only its own layer and lower ones. The top-level modules are layer 0.
LAYERS = {"ports": 1, "ops": 2, "numerics": 4, "core": 5, "enums": 6}
LAYERS |= dict.fromkeys(("reference", "xla", "llvm"), 3)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_run_down():
    for path in SOURCES:
        package, layer = path.relative_to(ROOT).parts[:2]
        for name in imports(path):
            root, target = [*name.split("."), ""][:2]
            others = {"ops": ["pallas_kernels"], "llvm": ["llvmlite"], "core": ["llvmlite"]}.get(
                layer, []
            )
            assert root in {package, "jax", "numpy", *others, *sys.stdlib_module_names}, (
                path,
                name,
            )
            if root == "jaxops" and target != layer:
                level = LAYERS.get(layer, 0)
                assert level == 0 or LAYERS.get(target, 0) > level, (path, name)


def test_only_the_interpreter_reaches_into_jax():
    users = {
        path.relative_to(ROOT).as_posix() for path in SOURCES if "jax._src" in path.read_text()
    }
    assert users == {"pallas_kernels/interpret.py"}


def test_import_starts_no_back_end_and_a_cpu_loads_no_gpu_kernels():
    code = """
import sys, jax, jaxops
assert "llvmlite" not in sys.modules
assert not jax._src.xla_bridge.backends_are_initialized()
x = jax.numpy.ones((4, 2, 8))
jax.grad(lambda x: jaxops.sum(jaxops.layer_norm(jaxops.dot_product_attention(x, x, x))))(x)
unwanted = {"pallas_kernels", "jax.experimental.pallas", "flax", "torch", "array_api_strict"}
print(sorted(unwanted & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"[]\n"


def describe(name, thing):
    """Yields a line for `thing`, and for each public thing in it."""
    if inspect.ismodule(thing):
        for member in sorted(getattr(thing, "__all__", [])):
            # The Array API namespace follows `jax.numpy`; only what is ours is pinned.
            value = getattr(thing, member)
            if inspect.ismodule(value) or getattr(value, "__module__", "").startswith("jaxops"):
                yield from describe(f"{name}.{member}", value)
    elif inspect.isclass(thing) and issubclass(thing, enum.Enum):
        yield f"{name}: {', '.join(f'{k}={v.value}' for k, v in thing.__members__.items())}"
    elif callable(thing):
        signature = inspect.signature(thing)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        yield f"{name}{inspect.Signature(bare)}"
        if inspect.isclass(thing):
            fields = (
                {f.name for f in dataclasses.fields(thing)}
                if dataclasses.is_dataclass(thing)
                else getattr(thing, "_fields", ())
            )
            for member in sorted(set(vars(thing)) - set(fields)):
                if not member.startswith("_"):
                    yield from describe(f"{name}.{member}", getattr(thing, member))
    else:
        yield name


def test_the_public_interface_is_the_committed_one():
    """Released lines may gain optional arguments. Any other change to one breaks a program."""
    assert (
        list(describe("jaxops", jaxops))
        == (ROOT / "tests/data/public_api.txt").read_text().splitlines()
    )


def test_info(capsys):
    assert command_line.main(["info"]) == 0
    text = capsys.readouterr().out
    assert "device: cpu" in text
    assert "not an NVIDIA GPU" in text
    assert f"processor: {target_cpu().name}" in text
    assert f"({target_cpu().lanes} float32 lanes)" in text


def only_probe(monkeypatch, function):
    probe = probes.Probe("the probe", function, [(4, 8)], "float32")
    monkeypatch.setattr(command_line, "_families", lambda: {"softmax": lambda: [probe]})


def test_info_says_why_there_are_no_cpu_kernels(monkeypatch, capsys):
    only_probe(monkeypatch, jaxops.softmax)
    monkeypatch.setattr(command_line, "target_cpu", lambda: "llvmlite is not installed")
    assert command_line.main(["info"]) == 0
    assert "no CPU kernels: llvmlite is not installed" in capsys.readouterr().out


@pytest.mark.slow
def test_check_passes_and_runs_every_cpu_kernel(monkeypatch, capsys):
    from jaxops.llvm.codegen import compiler

    ran, register = set(), compiler.register
    monkeypatch.setattr(
        compiler, "register", lambda name, *a: (ran.add(name), register(name, *a))[1]
    )
    jax.clear_caches()
    assert command_line.main(["check"]) == 0
    count = sum(len(list(family())) for family in command_line._families().values())
    assert len(re.findall(r"xla +error .* ok", capsys.readouterr().out)) == count
    source = "".join(path.read_text() for path in ROOT.glob("jaxops/llvm/**/*.py"))
    assert ran >= set(re.findall(r'\blaunch\(\s*"(\w+)"', source)) > {"attention"}


@pytest.mark.parametrize("fault", [1.01, float("nan"), "an error"])
def test_check_fails_on_a_mismatch(fault, monkeypatch, capsys):
    def faulty(x, implementation=None):
        factor = fault if implementation == "xla" else 1
        return jaxops.softmax(x, implementation=implementation) * factor

    only_probe(monkeypatch, faulty)
    assert command_line.main(["check"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_check_names_a_probe_before_it_runs(monkeypatch, capsys):
    def stuck(x, implementation=None):
        if implementation == "xla":
            raise KeyboardInterrupt
        return jaxops.softmax(x)

    only_probe(monkeypatch, stuck)
    with pytest.raises(KeyboardInterrupt):
        command_line.main(["check"])
    assert capsys.readouterr().out.split() == ["the", "probe", "float32", "xla"]
