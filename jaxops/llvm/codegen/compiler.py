"""Compiles LLVM IR for a processor, and registers the result with XLA."""

import ctypes
import hashlib
import threading
from typing import Any

import jax
import llvmlite.binding as llvm

from jaxops.core.cpu import Cpu

# The machine code of each target, which must live as long as any program that calls it.
_engines: dict[str, Any] = {}
_lock = threading.Lock()
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()


def _optimized(text: str, cpu: Cpu) -> tuple[Any, Any]:
    """Returns the module, and the machine that it is for."""
    target = llvm.Target.from_triple(cpu.triple)
    # Checked code is for tests, which would spend far longer on optimizing it than on running it.
    machine = target.create_target_machine(
        cpu.name, cpu.features, 0 if cpu.checked else 2, jit=True
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # Kernels come vectorized and unrolled as they should be.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    if cpu.checked:
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
    else:
        passes = builder.getModulePassManager()
    passes.run(module, builder)
    return module, machine


def assembly(text: str, cpu: Cpu) -> str:
    """Returns a module's assembly code, for any processor."""
    module, machine = _optimized(text, cpu)
    return machine.emit_assembly(module)


def register(name: str, text: str, cpu: Cpu) -> str:
    """Returns the custom call's target for a module, which is compiled the first time.

    The target depends on the text alone, so that the persistent compilation cache hits.
    """
    target = f"jaxops_{name}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    with _lock:
        if target not in _engines:
            engine = llvm.create_mcjit_compiler(*_optimized(text, cpu))
            engine.finalize_object()
            handler = ctypes.CFUNCTYPE(None)(engine.get_function_address("handler"))
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
            _engines[target] = engine
    return target
