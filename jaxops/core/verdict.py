"""Decides whether a family of GPU kernels may be the default here, by running its probes once.

Each verdict is a file, named for the family and for all that the machine code depends on. It says
"failed" while the probes run, so a hang or an abort counts against them in the next process.
"""

import contextlib
import functools
import hashlib
import importlib
import io
import json
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import jax

from jaxops.core import device

_UNFINISHED = "they hung, or their process ended"
# Another process may be running the same probes. After this many seconds it counts as hung.
_LONGEST_WAIT = 300


def failure(families: Sequence[str]) -> str | None:
    """Returns why a default call must not use these families of kernels, or None.

    Raises:
        RuntimeError: in place of a reason, if there are several processes.
    """
    if (gpu := device.attached_gpu()) is None:
        return None
    return next(filter(None, (_failure(gpu, family) for family in families)), None)


def renew(family: str, run_probes: Callable[[], str | None]) -> str | None:
    """Runs a family's probes, and keeps what they return: their first failure, or None."""
    if (gpu := device.attached_gpu()) is None:
        return run_probes()
    _failure.cache_clear()
    return _verdict(gpu, family, run_probes, again=True)


@functools.cache
def _failure(gpu: Any, family: str) -> str | None:
    def run_probes() -> str | None:
        # They call the public ops, which import this module.
        return importlib.import_module("jaxops.probes").try_out(family, gpu)

    if (found := _verdict(gpu, family, run_probes, again=False)) is None:
        return None
    reason = f"the probes of the {family} kernels failed on this machine ({found})"
    remedy = "`python -m jaxops check` runs them again"
    if jax.process_count() > 1:  # The others may have passed, and all must run one program.
        raise RuntimeError(f"{reason}; set JAXOPS_IMPLEMENTATION=xla on every host; {remedy}")
    warnings.warn(f"jaxops uses XLA, since {reason}; {remedy}", stacklevel=2)
    return reason


def _verdict(
    gpu: Any, family: str, run_probes: Callable[[], str | None], again: bool
) -> str | None:
    key = {**device.describe(gpu), "jaxops": importlib.import_module("jaxops").__version__}
    key["family"] = family
    with _locked(_path(key)) as file:
        if not again:
            with contextlib.suppress(ValueError, LookupError, TypeError):  # It is new, or damaged.
                return json.loads(file.read())["failure"]
        _write(file, key | {"failure": _UNFINISHED})
        found = run_probes()
        # Memory that this process has filled says nothing about the next one.
        _write(file, key if "RESOURCE_EXHAUSTED" in str(found) else key | {"failure": found})
        return found


def _path(key: Mapping[str, str]) -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:16]
    name = f"{key['family'].replace(' ', '-')}-{digest}.json"
    return Path(os.environ.get("JAXOPS_CACHE_DIR") or Path(caches, "jaxops"), name)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[IO[bytes]]:
    """Opens a verdict for this process alone. Where it cannot be written, a copy stands in."""
    import fcntl  # Windows lacks it, and has no GPU kernels either.

    file: IO[bytes] = io.BytesIO()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError:
        with contextlib.suppress(OSError):
            file = io.BytesIO(path.read_bytes())
    with file:
        deadline = time.monotonic() + _LONGEST_WAIT
        with contextlib.suppress(OSError):  # Not every file system has locks.
            while time.monotonic() < deadline:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.1)
        file.seek(0)
        yield file


def _write(file: IO[bytes], record: Mapping[str, str | None]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the next process runs the probes again.
        file.truncate(0)
        file.write(json.dumps(record, indent=2).encode())
        os.fsync(file)  # A GPU that hangs may take the machine with it.
