"""Calls a kernel from JAX. It is written and compiled when the program is lowered."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxops.core import cpu as host
from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen import compiler
from jaxops.llvm.codegen.tasks import BEFORE, Kernel, Signature, write_module

# In nanoseconds of one core: the work that repays waking a thread, and taking a task.
_WORTH_A_THREAD, _WORTH_A_TASK = 10_000, 20_000


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Launch:
    name: str
    kernel: Kernel
    cpu: Cpu
    signature: Signature
    sizes: tuple[int, ...]
    threads: int
    aliases: Mapping[int, int]

    def __repr__(self) -> str:
        return self.name


def launch(
    name: str,
    kernel: Kernel,
    cpu: Cpu,
    operands: Mapping[str, Array | None],
    results: Mapping[str, Any],
    *,
    tasks: int,
    nanoseconds: float,
    **sizes: int,
) -> dict[str, Array]:
    """Runs `kernel` once for each task, and returns the results by name.

    Args:
        name: shown in profiles and errors.
        kernel: writes the code of a task. It must not close over a traced value.
        cpu: what to compile it for.
        operands: the arrays that it reads. One that is None is left out.
        results: a `jax.ShapeDtypeStruct` for each array that it writes in full, or an array that
            it updates in place.
        tasks: their number.
        nanoseconds: roughly what one core needs for all of them. It decides how many threads help.
        **sizes: integers that the kernel reads at run time, so that they cost no new kernel.
    """
    if tasks >= 2**31:
        raise ValueError(f"{name} would need {tasks} tasks, and 2**31 is the limit; split the call")
    arrays = {key: x for key, x in operands.items() if x is not None}
    updated = {key: x for key, x in results.items() if not isinstance(x, jax.ShapeDtypeStruct)}
    aliases = {len(arrays) + i: list(results).index(key) for i, key in enumerate(updated)}
    arrays |= {f"{key}{BEFORE}": x for key, x in updated.items()}
    shapes = (
        {key: jax.ShapeDtypeStruct(x.shape, x.dtype) for key, x in side.items()}
        for side in (arrays, results)
    )
    threads = max(min(host.cores(), tasks, int(nanoseconds // _WORTH_A_THREAD)), 1)
    grain = max(min(int(tasks * _WORTH_A_TASK / max(nanoseconds, 1)), tasks), 1)
    signature = Signature(next(shapes), next(shapes), tuple(sizes))
    call = _Launch(name, kernel, cpu, signature, (tasks, grain, *sizes.values()), threads, aliases)
    return dict(zip(results, _launch_p.bind(*arrays.values(), call=call), strict=True))


def _run(*arrays: Array, call: _Launch) -> Sequence[Array]:
    text, scratch_bytes = write_module(call.name, call.kernel, call.signature, call.cpu)
    scratch = jax.ShapeDtypeStruct((call.threads, scratch_bytes), np.uint8)
    function = jax.ffi.ffi_call(
        compiler.register(call.name, text, call.cpu),
        [*call.signature.results.values(), scratch],
        input_output_aliases=dict(call.aliases),
    )
    return function(*arrays, np.array(call.sizes, np.int32))[:-1]


def _evaluate(*arrays: Array, call: _Launch) -> Sequence[Array]:
    with jax.disable_jit(False):
        return jax.jit(lambda *xs: _launch_p.bind(*xs, call=call))(*arrays)


def _shapes(*_: Any, call: _Launch) -> list[Any]:
    return [jax.core.ShapedArray(y.shape, y.dtype) for y in call.signature.results.values()]


def _batch(arrays: Sequence[Array], axes: Sequence[int | None], *, call: _Launch) -> Any:
    mapped = {i: jnp.moveaxis(arrays[i], a, 0) for i, a in enumerate(axes) if a is not None}
    results = lax.map(
        lambda own: _launch_p.bind(*(own.get(i, x) for i, x in enumerate(arrays)), call=call),
        mapped,
    )
    return results, [0] * len(results)


_launch_p = Primitive("jaxops_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(_evaluate)
_launch_p.def_abstract_eval(_shapes)
batching.primitive_batchers[_launch_p] = _batch
mlir.register_lowering(_launch_p, mlir.lower_fun(_run), platform="cpu")
