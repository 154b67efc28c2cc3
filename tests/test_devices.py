"""Runs what needs several devices, or several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("module", sorted(p.name for p in ROOT.glob("tests/devices/test_*.py")))
def test_on_eight_devices(module):
    command = [sys.executable, "-m", "pytest", "-q", f"tests/devices/{module}"]
    # Partitioning is over before the machine code is optimized, which would take most of the time.
    flags = {"JAX_NUM_CPU_DEVICES": "8", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    environment = os.environ | flags
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_ring_attention_across_two_processes():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "examples.ring", "--coordinator", address, "--hosts", "2"]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2"}
    hosts = [
        subprocess.Popen(
            [*command, "--host", str(i)],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]
    try:
        reports = [host.communicate(timeout=240)[0].splitlines()[-1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    for report in reports:
        assert "on 4 devices" in report
        assert float(report.split()[-1]) < 2e-5
