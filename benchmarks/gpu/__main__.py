"""Checks the Pallas kernels on an NVIDIA GPU, then times them beside the alternatives."""

import argparse
import contextlib
import importlib
import os
import sys

# Each is a module of this package with `run(tiny)`. The sweep, which users never run, comes last.
SUITES = ("attention", "paging", "training", "reductions", "sweep")


def main() -> None:
    """Runs the suites named on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument(
        "--tiny", action="store_true", help="try the script on the CPU: the times mean nothing"
    )
    args = parser.parse_args()
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")

    # JAX would take three quarters of the GPU's memory, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    import jaxops
    from jaxops.core.device import target_gpu

    with jaxops.interpret_kernels() if args.tiny else contextlib.nullcontext():
        if isinstance(reason := target_gpu(), str):
            sys.exit(f"The kernels cannot run here: {reason}. On a CPU, --tiny tries the script.")
        print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
        for name in args.suites:
            importlib.import_module(f"benchmarks.gpu.{name}").run(args.tiny)


if __name__ == "__main__":
    main()
