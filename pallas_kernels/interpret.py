"""Fills the gaps in JAX's GPU interpreter, so that the kernel interpreted is the one that ships.

JAX's interpreter runs `wgmma` at once and unwatched, and lacks `mma` and `cp.async`. Here all
three work, and the asynchronous two stay in flight until the kernel waits for them:

- A `wgmma` reads shared memory when issued and again when awaited. So it races with a copy that
  was not awaited, with a write that was not committed, and with a buffer released too early.
  Reading its accumulator while it is in flight is an error.
- A `cp.async` fills its destination with NaN when issued, and with the data when awaited.

This module alone uses JAX's internals. It changes only kernels launched with `PARAMS`.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, dispatch
from jax._src.pallas import primitives as pallas_primitives
from jax._src.pallas.mosaic.interpret import utils
from jax._src.pallas.mosaic_gpu import primitives
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax._src.state import discharge
from jax._src.state.types import AbstractRef
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal
from jax.extend.core.primitives import get_p

_host: Any = gpu_callbacks
_JaxInterpreter: Any = jaxpr_interpret.JaxprInterpreter
_INT = jax.ShapeDtypeStruct((), jnp.int32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _CheckedParams(plgpu.InterpretGPUParams):
    pass


# Copies that share a simulated TMA thread pass for ordered, so there are more threads than any
# kernel has copies in flight.
PARAMS = _CheckedParams(detect_races=True, num_tma_threads_per_device=32)


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Raises any error of the kernels run inside, and leaves the interpreter fit for use."""
    try:
        yield
        jax.effects_barrier()
    except BaseException:
        _host.reset_gpu_interpret_mode_state()
        # The failed call's token would fail every later one.
        dispatch.runtime_tokens.clear()
        raise


class _Warpgroup:
    """The accumulators of one warpgroup, and the operations that it has in flight."""

    def __init__(self, thread: Any, location: Any) -> None:
        self.thread, self.location = thread, location
        self.accumulators: dict[int, np.ndarray] = {}
        self.names = itertools.count()
        self.products: collections.deque[Any] = collections.deque()
        self.copies: collections.deque[Any] = collections.deque()

    def allocate(self, value: Any) -> np.int32:
        name = next(self.names)
        self.accumulators[name] = np.array(value)
        return np.int32(name)

    def read(self, name: Any, *, release: bool = False) -> np.ndarray:
        if any(int(name) == target for target, _ in self.products):
            raise RuntimeError("RACE DETECTED: an accumulator is used before its wgmma is awaited")
        return self.accumulators.pop(int(name)) if release else self.accumulators[int(name)]

    def release(self, name: Any) -> None:
        self.read(name, release=True)

    def start_product(self, name: Any, *operands: Any, source: Any) -> None:
        values = [self._operand(x, source) for x in operands]
        with np.errstate(all="ignore"):
            self.accumulators[int(name)] += np.matmul(*(x.astype(np.float32) for x in values))
        reads = [(x, value.tobytes(), source) for x, value in zip(operands, values, strict=True)]
        self.products.append((int(name), reads))

    def await_products(self, *, keep: int) -> None:
        while len(self.products) > keep:
            for operand, before, source in self.products.popleft()[1]:
                if self._operand(operand, source).tobytes() != before:
                    raise RuntimeError("RACE DETECTED: an operand changed under a running wgmma")

    def start_copy(self, source: Any, destination: Any) -> None:
        _, value = _host._get(0, self.location, self.thread, *source)
        poison = np.full_like(value, utils.get_uninitialized_value(value.dtype, "nan"))
        self.copies.append((destination, np.array(value)))
        _host._swap(0, self.location, self.thread, *destination, poison, None)

    def await_copies(self, *, keep: int) -> None:
        while len(self.copies) > keep:
            destination, value = self.copies.popleft()
            _host._swap(0, self.location, self.thread, *destination, value, None)

    def finish(self) -> None:
        if self.products or self.copies:
            raise RuntimeError("the kernel ended with a wgmma or a cp.async in flight")
        # jax 0.11 only prints a race.
        if _host.get_races().races_found:
            raise RuntimeError("RACE DETECTED: the accesses are printed above")

    def _operand(self, operand: Any, source: Any) -> np.ndarray:
        """Reads registers, or shared memory as the tensor core does: through the async proxy."""
        if not isinstance(operand, tuple):
            return np.asarray(operand)
        memory = _host._get_shared_memory()
        key = _host.HostAllocationKey.from_array(operand[0])
        logical = getattr(_host, "_remove_noop_transforms", tuple)(operand[1])
        access = memory.access(key, jax.tree.map(int, logical))
        value, _, _ = memory.get_buffer_content(key, access, self.thread)
        with memory.lock:
            # No kernel here runs single warps, so the first one's clock times the tensor core.
            clocks = memory.clocks[self.thread]
            clocks.inc(memory.thread_to_vc_position(self.thread.warp(0)))
            now = clocks.async_smem_clock.copy()
        _host.get_races().check_read(self.thread, now, key, access, source_info=source)
        return np.array(value)


def _on_host(method: Callable[..., Any], token: Any, thread: Any, location: Any, *args: Any) -> Any:
    warpgroups = vars(_host._get_shared_memory()).setdefault("jaxops_warpgroups", {})
    if thread not in warpgroups:
        warpgroups[thread] = _Warpgroup(thread, location)
    return token, method(warpgroups[thread], *args)


def _references(values: Sequence[Any], trees: Sequence[Any]) -> list[Any]:
    """Pairs the leading values with their transforms, whose leaves follow them."""
    leaves = iter(values[len(trees) :])
    return [
        (value, tuple(tree.unflatten(itertools.islice(leaves, tree.num_leaves))) if tree else ())
        for value, tree in zip(values, trees, strict=False)
    ]


class _Interpreter(_JaxInterpreter):  # type: ignore[misc]
    """Takes over the equations in `_RULES`, and hands JAX's interpreter the rest, one by one."""

    def interpret(self, jaxpr: Any, token: Any, *args: Any) -> tuple[Any, list[Any]]:
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, Literal) else values[x] for x in atoms]

        for eqn in jaxpr.eqns:
            rule = _RULES.get(eqn.primitive, _Interpreter.by_jax)
            token, results = rule(self, eqn, token, read(eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return token, read(jaxpr.outvars)

    def by_jax(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        given = {x: y for x, y in zip(eqn.invars, args, strict=True) if not isinstance(x, Literal)}
        alone = types.SimpleNamespace(
            constvars=[], invars=list(given), eqns=[eqn], outvars=eqn.outvars
        )
        return super().interpret(alone, token, *given.values())

    def call(self, method: Any, token: Any, *args: Any, result: Any = None, **static: Any) -> Any:
        """Calls a method of this thread's `_Warpgroup` at run time."""

        def run(token: Any, thread: Any, location: Any, *args: Any) -> Any:
            return _on_host(functools.partial(method, **static), token, thread, location, *args)

        located = (token, self.thread, self.mesh_location)
        token, value = callback.io_callback(
            _host.fail_on_exception(run), (_INT, result), *located, *args
        )
        return token, [] if result is None else [value]

    def mma(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        total, a, b = args
        return token, [total + jnp.dot(a.astype(total.dtype), b.astype(total.dtype))]

    def wgmma(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        trees = [eqn.params[f"{name}_transforms_tree"] for name in ("acc", "a", "b")]
        (name, sliced), a, b = _references(args, trees)
        if sliced:
            raise NotImplementedError("wgmma on a slice of an accumulator is not interpreted")
        if not isinstance(eqn.invars[1].aval, AbstractRef):
            a = a[0]
        return self.call(_Warpgroup.start_product, token, name, a, b, source=eqn.source_info)

    def wgmma_wait(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        return self.call(_Warpgroup.await_products, token, keep=_count(eqn, args))

    def accumulator(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        if (keep := eqn.params["wait_n"]) is not None:
            token, _ = self.call(_Warpgroup.await_products, token, keep=keep)
        return self.call(_Warpgroup.read, token, *args, result=eqn.outvars[0].aval)

    def run_scoped(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        body = eqn.params["jaxpr"]
        avals = [x.aval for x in body.invars]
        if not avals or any(aval.memory_space != plgpu.REGS for aval in avals):
            return self.by_jax(eqn, token, args)
        names = []
        for aval in avals:
            zeros = jnp.zeros(aval.shape, aval.dtype)
            token, name = self.call(_Warpgroup.allocate, token, zeros, result=_INT)
            names += name
        token, results = self.interpret(body, token, *args, *names)
        for name in names:
            token, _ = self.call(_Warpgroup.release, token, name)
        return token, results

    def run_state(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        """Runs a body on accumulators that start from given values, then awaits every wgmma."""
        body = eqn.params["jaxpr"]
        fresh = [i for i, x in enumerate(body.invars) if x.aval.memory_space == plgpu.REGS]
        fresh = [i for i in fresh if not isinstance(eqn.invars[i].aval, AbstractRef)]
        # A value that the body closes over reaches it as a reference, which it only reads.
        results, refs = list(args), list(args)
        for i, x in enumerate(eqn.invars):
            if i in fresh:
                token, [refs[i]] = self.call(_Warpgroup.allocate, token, args[i], result=_INT)
            elif not isinstance(x.aval, AbstractRef):
                refs[i] = _Constant(args[i])
        token, _ = self.interpret(body, token, *refs)
        token, _ = self.call(_Warpgroup.await_products, token, keep=0)
        for i in fresh:
            aval = eqn.outvars[i].aval
            token, [results[i]] = self.call(
                _Warpgroup.read, token, refs[i], result=aval, release=True
            )
        return token, results

    def get(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        if isinstance(args[0], _Constant):
            return token, [args[0].value]
        return self.by_jax(eqn, token, args)

    def copy(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        if eqn.params["has_barrier"]:
            return self.by_jax(eqn, token, args)
        trees = [eqn.params[f"{name}_transforms_treedef"] for name in ("src", "dst")]
        return self.call(_Warpgroup.start_copy, token, *_references(args, trees))

    def copy_wait(self, eqn: Any, token: Any, args: list[Any]) -> Any:
        return self.call(_Warpgroup.await_copies, token, keep=_count(eqn, args))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Constant:
    value: Any


def _count(eqn: Any, args: list[Any]) -> int:
    """Returns how many operations a wait leaves in flight: an operand in jax 0.11."""
    return int(args[0] if args else eqn.params["n"])


_RULES: dict[Any, Callable[..., Any]] = {
    primitives.mma_p: _Interpreter.mma,
    primitives.wgmma_ref_p: _Interpreter.wgmma,
    primitives.wgmma_wait_p: _Interpreter.wgmma_wait,
    primitives.wgmma_accumulator_deref_p: _Interpreter.accumulator,
    primitives.copy_gmem_to_smem_p: _Interpreter.copy,
    primitives.wait_gmem_to_smem_p: _Interpreter.copy_wait,
    pallas_primitives.run_scoped_p: _Interpreter.run_scoped,
    discharge.run_state_p: _Interpreter.run_state,
    get_p: _Interpreter.get,
}


def _choose_interpreter(**fields: Any) -> Any:
    if not isinstance(fields["interpret_params"], _CheckedParams):
        return _JaxInterpreter(**fields)
    interpreter = _Interpreter(**fields)

    def whole_kernel(jaxpr: Any, token: Any, *args: Any) -> Any:
        token, results = interpreter.interpret(jaxpr, token, *args)
        return interpreter.call(_Warpgroup.finish, token)[0], results

    return types.SimpleNamespace(interpret=whole_kernel)


# For good, not for the span of `checked`: a kernel traced inside it may be lowered after it.
jaxpr_interpret.JaxprInterpreter = _choose_interpreter  # type: ignore[assignment, misc]
