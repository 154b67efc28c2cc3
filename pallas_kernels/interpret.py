"""Fills the gaps in JAX's GPU interpreter, so that the kernel interpreted is the one that ships.

JAX keeps the memory, the barriers and the race detector. It runs `wgmma` at once and unwatched,
and lacks `mma` and `cp.async`. Here the asynchronous two stay in flight until they are awaited:

- A `wgmma` reads shared memory when issued and again when awaited. So it races with a copy that
  was not awaited, with a write that was not committed, and with a buffer released too early.
  Using its accumulator while it is in flight is an error.
- A `cp.async` fills its destination with NaN when issued, and with the data when awaited.

JAX also compiles each warpgroup into an XLA program, whose waits block XLA's thread pool: three
warpgroups deadlock on two cores. Here each steps through the kernel in Python, on its own thread.

This module alone uses JAX's internals. It changes only kernels launched with `PARAMS`.
"""

import collections
import contextlib
import dataclasses
import itertools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import callback, dispatch
from jax._src.pallas.mosaic.interpret import utils
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks, jaxpr_interpret
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import AbstractRef
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import Literal

from pallas_kernels.numpy_rules import NUMPY_RULES

_host: Any = gpu_callbacks
_JaxInterpreter: Any = jaxpr_interpret.JaxprInterpreter
_this_thread = threading.local()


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


@dataclasses.dataclass(eq=False)
class _Registers:
    """An accumulator, or a value that the body of a `run_state` closes over."""

    value: Any


class _Warpgroup:
    """Runs one warpgroup of one block. A primitive's rule is the method `on_<its name>`."""

    def __init__(self, token: Any, **fields: Any) -> None:
        self.token, self.thread, self.location = token, fields["thread"], fields["mesh_location"]
        self.products: collections.deque[Any] = collections.deque()
        self.copies: collections.deque[Any] = collections.deque()
        # JAX's interpreter gets single equations, and hands back the bodies inside them.
        self.jax = _JaxInterpreter(**fields)
        self.interpret_by_jax = self.jax.interpret
        vars(self.jax)["interpret"] = lambda body, token, *args: (token, self.run(body, *args))

    def run_kernel(self, jaxpr: Any, *args: Any) -> None:
        self.run(jaxpr, *args)
        if self.products or self.copies:
            raise RuntimeError("the kernel ended with a wgmma or a cp.async in flight")
        if _host.get_races().races_found:  # jax 0.11 only prints a race.
            raise RuntimeError("RACE DETECTED: the accesses are printed above")

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [_typed(x.val, x) if isinstance(x, Literal) else values[x] for x in atoms]

        for eqn in jaxpr.eqns:
            name, operands = eqn.primitive.name.removesuffix("_p"), read(eqn.invars)
            if name in NUMPY_RULES:
                results = NUMPY_RULES[name](*operands, **eqn.params)
                results = results if eqn.primitive.multiple_results else [results]
            else:
                results = getattr(self, f"on_{name}", self.by_jax)(eqn, *operands) or []
            for x, result in zip(eqn.outvars, results, strict=True):
                values[x] = result if isinstance(x.aval, AbstractRef) else _typed(result, x)
        return read(jaxpr.outvars)

    def by_jax(self, eqn: Any, *args: Any) -> Any:
        given = {x: y for x, y in zip(eqn.invars, args, strict=True) if not isinstance(x, Literal)}
        alone = types.SimpleNamespace(
            constvars=[], invars=list(given), eqns=[eqn], outvars=eqn.outvars
        )
        return self.interpret_by_jax(alone, self.token, *given.values())[1]

    def on_jit(self, eqn: Any, *args: Any) -> Any:
        return self.run(eqn.params["jaxpr"], *args)

    def on_cond(self, eqn: Any, index: Any, *args: Any) -> Any:
        return self.run(eqn.params["branches"][int(index)], *args)

    def on_while(self, eqn: Any, *args: Any) -> Any:
        rest = iter(args)
        for_test = list(itertools.islice(rest, eqn.params["cond_nconsts"]))
        for_body, carry = list(itertools.islice(rest, eqn.params["body_nconsts"])), list(rest)
        while self.run(eqn.params["cond_jaxpr"], *for_test, *carry)[0]:
            carry = self.run(eqn.params["body_jaxpr"], *for_body, *carry)
        return carry

    def on_scan(self, eqn: Any, *args: Any) -> Any:
        """Runs a loop with static bounds: Mosaic has no scan over arrays."""
        constants, carry, _ = (list(x) for x in eqn.params["ft_in"].update(args).unpack())
        for _ in range(eqn.params["length"]):
            carry = self.run(eqn.params["jaxpr"], *constants, *carry)
        return carry

    def on_run_scoped(self, eqn: Any, *args: Any) -> Any:
        avals = [x.aval for x in eqn.params["jaxpr"].invars]
        if any(aval.memory_space != plgpu.REGS for aval in avals):
            return self.by_jax(eqn, *args)
        zeros = [_Registers(np.zeros(aval.shape, aval.dtype)) for aval in avals]
        return self.run(eqn.params["jaxpr"], *args, *zeros)

    def on_run_state(self, eqn: Any, *args: Any) -> Any:
        is_ref = [isinstance(x.aval, AbstractRef) for x in eqn.invars]
        refs = [x if flag else _Registers(x) for x, flag in zip(args, is_ref, strict=True)]
        self.run(eqn.params["jaxpr"], *refs)
        self.await_products(0)
        return [x if flag else x.value for x, flag in zip(refs, is_ref, strict=True)]

    def on_get(self, eqn: Any, ref: Any, *indices: Any) -> Any:
        return [ref.value] if isinstance(ref, _Registers) else self.by_jax(eqn, ref, *indices)

    def on_inline_mgpu(self, eqn: Any, *args: Any) -> Any:
        """Knows the kernels' own functions by name. Values have no layout here."""
        function, count = eqn.params["mgpu_fn"], eqn.params["pytree_args"].num_leaves
        if (rule := getattr(self, f"inline_{function.__name__}", None)) is None:
            return self.by_jax(eqn, *args)
        transforms = eqn.params["pytree_ref_transforms"].unflatten(args[count:])
        operands = [x if t is None else (x, t) for x, t in zip(args, transforms, strict=False)]
        return rule(*operands, *function.__defaults__ or ())

    def inline_relabel_layout(self, tile: Any) -> Any:
        return [tile]

    def inline_store_last_rows(self, ref: Any, value: Any) -> None:
        self.write(ref, value[-ref[1][-1].get_indexer_shape()[0] :])

    def inline_store_last_columns(self, ref: Any, value: Any) -> None:
        self.write(ref, value[:, -ref[1][-1].get_indexer_shape()[1] :])

    def inline_scan_rows(self, tile: Any) -> Any:
        return [np.cumsum(tile, 1, tile.dtype)]

    def inline_gather_elements(self, ref: Any, indices: Any) -> Any:
        if indices.min() < 0:
            raise IndexError(f"a gather has the index {indices.min()}")
        return [self.load(ref)[indices]]

    def inline_copy_rows(self, source: Any, numbers: Any, buffer: Any) -> None:
        matrix, (strips, rows, width) = self.load(source), self.load(buffer).shape
        tile = np.where(numbers[:, None] >= 0, matrix[numbers.clip(0)], np.zeros((), matrix.dtype))
        self.start_copy(buffer, tile.reshape(rows, strips, width).swapaxes(0, 1))

    def inline_await_rows(self, keep: int) -> None:
        while len(self.copies) > keep:
            self.write(*self.copies.popleft())

    def inline_store_rows(self, ref: Any, numbers: Any, value: Any) -> None:
        shape = ref[1][-1].get_indexer_shape()
        for number, row in zip(numbers.reshape(len(value), -1)[:, 0], value, strict=True):
            if number >= 0:
                self.write(
                    (ref[0], (*ref[1], NDIndexer.from_indices_shape(int(number), shape))), row
                )

    def on_wgmma_ref(self, eqn: Any, *args: Any) -> None:
        trees = [eqn.params[f"{name}_transforms_tree"] for name in ("acc", "a", "b")]
        (total, sliced), *operands = _references(args, trees)
        if sliced:
            raise NotImplementedError("wgmma on a slice of an accumulator is not interpreted")
        in_memory = operands if isinstance(eqn.invars[1].aval, AbstractRef) else operands[1:]
        values = [self.tensor_core_read(x, eqn) for x in in_memory]
        a, b = [operands[0][0], *values][-2:]
        total.value = NUMPY_RULES["mma"](total.value, a, b)
        self.products.append((total, eqn, list(zip(in_memory, values, strict=True))))

    def on_wgmma_wait(self, eqn: Any, *args: Any) -> None:
        self.await_products(_left_in_flight(eqn, args))

    def on_wgmma_accumulator_deref(self, eqn: Any, total: _Registers) -> Any:
        if eqn.params["wait_n"] is not None:
            self.await_products(eqn.params["wait_n"])
        return [self.settled(total).value]

    def on_wgmma_accumulator_store(self, eqn: Any, total: _Registers, value: Any) -> Any:
        self.settled(total).value = value
        return [value]

    def settled(self, total: _Registers) -> _Registers:
        if any(total is target for target, *_ in self.products):
            raise RuntimeError("RACE DETECTED: an accumulator is used before its wgmma is awaited")
        return total

    def await_products(self, keep: int) -> None:
        while len(self.products) > keep:
            _, eqn, reads = self.products.popleft()
            if any(self.tensor_core_read(x, eqn).tobytes() != old.tobytes() for x, old in reads):
                raise RuntimeError("RACE DETECTED: an operand changed under a running wgmma")

    def tensor_core_read(self, operand: Any, eqn: Any) -> Any:
        """Reads shared memory through the async proxy, which sees only committed writes."""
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
        _host.get_races().check_read(self.thread, now, key, access, source_info=eqn.source_info)
        return np.array(value)

    def on_copy_gmem_to_smem(self, eqn: Any, *args: Any) -> None:
        if eqn.params["has_barrier"]:
            self.by_jax(eqn, *args)
            return
        trees = [eqn.params[f"{name}_transforms_treedef"] for name in ("src", "dst")]
        source, destination = _references(args, trees)
        self.start_copy(destination, self.load(source))

    def on_wait_gmem_to_smem(self, eqn: Any, *args: Any) -> None:
        self.inline_await_rows(_left_in_flight(eqn, args))

    def start_copy(self, destination: Any, value: Any) -> None:
        self.copies.append((destination, value))
        poison = utils.get_uninitialized_value(value.dtype, "nan")
        self.write(destination, np.full_like(value, poison))

    def load(self, source: Any) -> Any:
        return np.array(_host._get(self.token, self.location, self.thread, *source)[1])

    def write(self, destination: Any, value: Any) -> Any:
        _host._swap(self.token, self.location, self.thread, *destination, value, None)


def _typed(value: Any, atom: Any) -> Any:
    return np.asarray(value).astype(atom.aval.dtype)


def _references(values: Sequence[Any], trees: Sequence[Any]) -> list[Any]:
    """Pairs the leading values with their transforms, whose leaves follow them."""
    leaves = iter(values[len(trees) :])
    return [
        (value, tuple(tree.unflatten(itertools.islice(leaves, tree.num_leaves))) if tree else ())
        for value, tree in zip(values, trees, strict=False)
    ]


def _left_in_flight(eqn: Any, args: Sequence[Any]) -> int:
    """Returns a wait's count, which in jax 0.11 is an operand."""
    return int(args[0] if args else eqn.params["n"])


def _choose_interpreter(**fields: Any) -> Any:
    if not isinstance(fields["interpret_params"], _CheckedParams):
        return _JaxInterpreter(**fields)

    def interpret(jaxpr: Any, token: Any, *refs: Any) -> Any:
        @_host.fail_on_exception  # type: ignore[untyped-decorator]
        def on_host(token: Any, thread: Any, location: Any, *refs: Any) -> Any:
            located = {**fields, "thread": thread, "mesh_location": location}
            _this_thread.is_warpgroup = True
            try:
                with np.errstate(all="ignore"), jax.enable_x64(True):
                    _Warpgroup(token, **located).run_kernel(jaxpr, *map(np.asarray, refs))
            finally:
                _this_thread.is_warpgroup = False
            return token

        operands = (token, fields["thread"], fields["mesh_location"], *refs)
        return callback.io_callback(on_host, jax.ShapeDtypeStruct((), jnp.int32), *operands), []

    return types.SimpleNamespace(interpret=interpret)


def _io_callback(
    function: Callable[..., Any], result: Any, *args: Any, ordered: bool = False, **kwargs: Any
) -> Any:
    """Lets JAX's interpreter, called by a warpgroup that is on the host already, stay there."""
    if getattr(_this_thread, "is_warpgroup", False):
        return function(*args, **kwargs)
    return callback.io_callback(function, result, *args, ordered=ordered, **kwargs)


# For good, not for the span of `checked`: a kernel traced inside it may be lowered after it.
vars(jaxpr_interpret)["JaxprInterpreter"] = _choose_interpreter
for _module in (jaxpr_interpret, gpu_callbacks):
    vars(_module)["callback"] = types.SimpleNamespace(io_callback=_io_callback)
