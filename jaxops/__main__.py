"""`python -m jaxops info` shows what this machine gets; `check` tests that it is right."""

import argparse
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax

import jaxops
from jaxops import cpu_probes, probes
from jaxops.core import verdict
from jaxops.core.backends import BACKENDS, Implementation
from jaxops.core.cpu import target_cpu
from jaxops.core.device import default_device, device_for
from jaxops.core.explain import format_table
from jaxops.core.preference import preferred_implementation
from jaxops.probes import Probe, Results


def info() -> int:
    """Prints the versions, the hardware, and the implementation that each kind of call gets."""
    print("jaxops", jaxops.__version__)
    for package in ("jax", "jaxlib", "numpy", "llvmlite"):
        found = [d.version for d in importlib.metadata.distributions(name=package)]
        print(package, found[0] if found else "(not installed)")
    device = default_device()
    capability = getattr(device, "compute_capability", None)
    print(f"Python {platform.python_version()}")
    print(f"device: {device.device_kind}" + f", compute capability {capability}" * bool(capability))
    print(f"processor: {_processor()}", flush=True)

    rows = [("call", "dtype", "implementation", "passed over")]
    for family in _families().values():
        for probe in family():
            choice = probes.choice(probe, preferred_implementation())
            reasons = (f"{name}: {reason}" for name, reason in choice.passed_over.items())
            rows.append((probe.label, probe.dtype, choice.implementation, "; ".join(reasons)))
    print("\n" + format_table(rows))
    return 0


def _families() -> Mapping[str, Callable[[], Iterator[Probe]]]:
    return {**probes.families(), **cpu_probes.families()}


def _processor() -> str:
    if isinstance(cpu := target_cpu(), str):
        return f"{platform.machine()}, with no CPU kernels: {cpu}"
    vectors = f"{32 * cpu.lanes}-bit vectors ({cpu.lanes} float32 lanes)"
    dots = ", bfloat16 dot products" * cpu.bfloat16_dot
    return f"{cpu.name} ({platform.machine()}), {vectors}{dots}"


def check() -> int:
    """Compares each back end that this machine can run with the reference, and renews verdicts."""
    passed = True
    for family, own in _families().items():
        expected = [(x, functools.cache(lambda x=x: probes.results(x, "reference"))) for x in own()]
        # XLA comes first, so that the reference does not run on a kernel's record.
        for name in reversed([name for name in BACKENDS if name != "reference"]):
            run = functools.partial(_check_family, name, expected)
            with jax.default_device(device_for(BACKENDS[name].platform)):
                passed &= (verdict.renew(family, run) if _has_verdict(name) else run()) is None
    return int(not passed)


def _has_verdict(name: Implementation) -> bool:
    return isinstance(machine := BACKENDS[name].probe(), Mapping) and "verdict" in machine


def _check_family(
    name: Implementation, expected: Sequence[tuple[Probe, Callable[[], Results]]]
) -> str | None:
    """Prints a line for each probe that the back end takes, and returns the first failure."""
    failure = None
    for probe, reference in expected:
        if BACKENDS[name].custom_call and not probes.takes(name, probe):
            continue
        # Printed at once, so that a hang names its kernel.
        print(f"{probe.label:44}{probe.dtype:10}{name:8}", end="", flush=True)
        right, error = probes.compare(probe, name, reference)
        print(f"{error}  {'ok' if right else 'MISMATCH'}", flush=True)
        if not right:
            failure = failure or f"{probe.label}, {probe.dtype}: {error}"
    return failure


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m jaxops", description=__doc__)
    parser.add_argument("command", choices=["info", "check"])
    return {"info": info, "check": check}[parser.parse_args(argv).command]()


if __name__ == "__main__":
    sys.exit(main())
