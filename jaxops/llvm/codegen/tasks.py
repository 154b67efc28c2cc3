"""A kernel is written as one task. XLA's threads take the tasks of a call in rising order.

The calling thread takes tasks too, and then waits only for those that are running. A task may wait
for earlier ones, which some thread has already taken. So neither a busy pool nor a single core can
deadlock a call.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxops.core.cpu import FFI_MAJOR, FFI_MINOR, Cpu
from jaxops.llvm.codegen import ffi, ir
from jaxops.llvm.codegen.buffers import CACHE_LINE, Buffer, row_major
from jaxops.llvm.codegen.control import Var, branch, loop, when, while_
from jaxops.llvm.codegen.pages import advise_huge_pages
from jaxops.llvm.codegen.values import Index, Value, index, minimum

# A job is the state of one call, in words. Each counter has its own cache line, and each task's
# progress follows the rest.
_NEXT, _DONE, _OWNERS, _SLOTS, _UNFINISHED, _FAULT, _FRAME, _PROGRESS = 0, 8, 16, 17, 24, 25, 32, 40
FINISHED = 2**62
# A waiting thread yields its core so many times, and then sleeps, so many microseconds at a time.
_YIELDS, _SLEEP = 2000, 50
# The sizes that come first in the last operand, before the kernel's own.
LAUNCH_SIZES = ("tasks", "grain")
# Ends the name of an operand that a result overwrites.
BEFORE = " before"

Kernel: TypeAlias = Callable[["Task"], None]


class Signature(NamedTuple):
    """A kernel's operands and results as shapes and dtypes by name, and its sizes' names."""

    operands: Mapping[str, Any]
    results: Mapping[str, Any]
    sizes: tuple[str, ...]


@dataclasses.dataclass
class Task:
    """What a kernel gets.

    Attributes:
        number: counts from 0.
        buffers: the operands and results, by name.
        sizes: the integers that were passed to `launch`, as values.
    """

    number: Value
    buffers: dict[str, Buffer]
    sizes: dict[str, Value]
    _job: str
    _scratch: str
    scratch_bytes: int = 0
    is_ordered: bool = False

    def scratch(self, name: str, *shape: int, dtype: Any = "float32") -> Buffer:
        """Returns memory of this thread's own, which holds anything when a task begins."""
        dtype, address = np.dtype(dtype), ir.offset(self._scratch, "i8", str(self.scratch_bytes))
        self.scratch_bytes += -(-math.prod(shape) * dtype.itemsize // CACHE_LINE) * CACHE_LINE
        return Buffer(name, address, dtype, shape, row_major(shape), shape)

    def publish(self, progress: Index) -> None:
        """Tells later tasks how far this one has come. It starts at 0, and must not fall."""
        self.is_ordered = True
        store_word(self._job, _PROGRESS + self.number, progress)

    def wait(self, progress: Index, matters: Callable[[Value], Value | bool]) -> None:
        """Waits until each earlier task that `matters` has published `progress`, or has ended.

        Tasks that add to one array in this order get the same bits in every run.
        """
        self.is_ordered, job = True, self._job
        first = Var(load_word(job, _UNFINISHED))
        with while_(lambda: load_word(job, _PROGRESS + first.value) == FINISHED):
            first.value += 1
        store_word(job, _UNFINISHED, first.value)
        for other in loop(first.value, self.number):
            with when(load_word(job, _PROGRESS + other) < progress), when(matters(other)):
                wait_until(job, _PROGRESS + other, progress)


def word_address(job: str, word: Index) -> str:
    return ir.offset(job, "i64", index(word).name)


def load_word(job: str, word: Index) -> Value:
    return Value(
        ir.emit(f"load atomic i64, ptr {word_address(job, word)} acquire, align 8"), "int64"
    )


def store_word(job: str, word: Index, x: Index) -> None:
    ir.do(f"store atomic {index(x)}, ptr {word_address(job, word)} release, align 8")


def add_to_word(job: str, word: int, x: Index) -> Value:
    return Value(
        ir.emit(f"atomicrmw add ptr {word_address(job, word)}, {index(x)} acq_rel"), "int64"
    )


def wait_until(job: str, word: Index, least: Index) -> None:
    rounds = Var(index(0))
    with while_(lambda: load_word(job, word) < least):
        for soon in branch(rounds.value < _YIELDS):
            ir.call(*(("sched_yield", "i32") if soon else ("usleep", "i32", ("i32", str(_SLEEP)))))
        rounds.value += 1


def _buffer(frame: str, side: str, position: int, name: str, like: Any) -> Buffer:
    """Reads one of the "args" or "rets" of a call."""
    table = ffi.read(frame, "CallFrame", f"{side}.{side}")
    struct = ir.emit(f"load ptr, ptr {ir.offset(table, 'ptr', str(position))}")
    dims = ffi.read(struct, "Buffer", "dims")
    shape = tuple(
        Value(ir.emit(f"load i64, ptr {word_address(dims, i)}"), "int64")
        for i in range(len(like.shape))
    )
    address = ffi.read(struct, "Buffer", "data")
    layout = shape, row_major(shape), tuple(like.shape)
    return Buffer(name, address, np.dtype(like.dtype), *layout, read_only=side == "args")


def _sizes(frame: str, signature: Signature) -> dict[str, Value]:
    names = (*LAUNCH_SIZES, *signature.sizes)
    sizes = _buffer(frame, "args", len(signature.operands), "sizes", np.zeros(len(names), np.int32))
    return {name: index(sizes.specialized()[i]) for i, name in enumerate(names)}


def _scratch(frame: str, signature: Signature) -> Buffer:
    """It is the last result, with a row for each thread."""
    return _buffer(frame, "rets", len(signature.results), "scratch", np.empty((0, 0), np.uint8))


def write_module(name: str, kernel: Kernel, signature: Signature, cpu: Cpu) -> tuple[str, int]:
    """Returns LLVM IR with the function "handler" for XLA, and the bytes of a thread's scratch."""
    with ir.module(cpu) as module:
        task = _write_task(kernel, signature)
        _write_workers(signature, task)
        _write_handler(name, signature, task)
        return module.text(), task.scratch_bytes + CACHE_LINE


def _write_task(kernel: Kernel, signature: Signature) -> Task:
    module = ir.current()
    with ir.function("task", "void", "%job", "%frame", "noalias %scratch", "%number"):
        module.fault = ir.allocate("i32")
        ir.do(f"store i32 0, ptr {module.fault}")
        buffers = {  # A result that is updated in place replaces its operand.
            name.removesuffix(BEFORE): _buffer("%frame", side, i, name, like)
            for side, arrays in (("args", signature.operands), ("rets", signature.results))
            for i, (name, like) in enumerate(arrays.items())
        }
        number = Value(ir.emit("load i64, ptr %number"), "int64")
        kernel(task := Task(number, buffers, _sizes("%frame", signature), "%job", "%scratch"))
        if module.cpu.checked:
            fault = Value(ir.emit(f"load i32, ptr {module.fault}"), "int32")
            with when(fault != 0):
                store_word("%job", _FAULT, fault)
    return task


def _write_workers(signature: Signature, task: Task) -> None:
    with ir.function("work", "void", "%job"):
        # A thread that starts after the call has returned finds no task, and reads only the job.
        tasks, grain = load_word("%job", _FRAME + 1), load_word("%job", _FRAME + 2)
        first, done = Var(add_to_word("%job", _NEXT, grain)), Var(index(0))
        with when(first.value < tasks):
            frame, number = (
                ir.emit(f"load ptr, ptr {word_address('%job', _FRAME)}"),
                ir.allocate("i64"),
            )
            rows = _scratch(frame, signature)
            row = ir.offset(
                rows.address, "i8", (add_to_word("%job", _SLOTS, 1) * rows.shape[1]).name
            )
            excess = -Value(ir.emit(f"ptrtoint ptr {row} to i64"), "int64") & CACHE_LINE - 1
            scratch = ir.offset(row, "i8", excess.name)
            with while_(lambda: first.value < tasks):
                for i in loop(first.value, minimum(first.value + grain, tasks)):
                    if ir.current().cpu.checked:  # A read of what was never written gives NaN.
                        size = ("i64", str(task.scratch_bytes))
                        ir.call("memset", "ptr", ("ptr", scratch), ("i32", "255"), size)
                    ir.do(f"store {i}, ptr {number}")
                    ir.do(f"call void @task(ptr %job, ptr {frame}, ptr {scratch}, ptr {number})")
                    if task.is_ordered:
                        store_word("%job", _PROGRESS + i, FINISHED)
                    done.value += 1
                first.value = add_to_word("%job", _NEXT, grain)
            add_to_word("%job", _DONE, done.value)
    with ir.function("release", "void", "%job"), when(add_to_word("%job", _OWNERS, -1) == 1):
        ir.call("free", "void", ("ptr", "%job"))
    with ir.function("helper", "void", "%job"):
        ir.do("call void @work(ptr %job)\ncall void @release(ptr %job)")


def _is_set(pointer: str) -> Value:
    return Value(ir.emit(f"icmp ne ptr {pointer}, null"), bool)


def _return(pointer: str) -> None:
    ir.do(f"ret ptr {pointer}\n{ir.fresh('b')}:")


def _fail(message: str) -> None:
    name, size = ir.fresh("message"), len(message) + 1
    ir.current().definitions[name] = f'@{name} = private constant [{size} x i8] c"{message}\\00"'
    _return(ffi.invoke("%frame", "Error_Create", message=f"@{name}", errc=ffi.INTERNAL_ERROR))


def _succeeds(function: str, **fields: object) -> Value:
    """A call without a thread pool is an error to XLA, but here it just runs on one thread."""
    error = ffi.invoke("%frame", function, **fields)
    with when(failed := _is_set(error)):
        ffi.invoke("%frame", "Error_Destroy", error=error)
    return ~failed


def _write_handler(name: str, signature: Signature, task: Task) -> None:
    with ir.function("handler", "ptr", "%frame"):
        _answer_metadata_query()
        for i, (result, like) in enumerate(signature.results.items()):
            if like.shape and result + BEFORE not in signature.operands:
                advise_huge_pages(_buffer("%frame", "rets", i, result, like))
        sizes = _sizes("%frame", signature)
        words = _PROGRESS + sizes["tasks"] * int(task.is_ordered)
        job = ir.call("calloc", "ptr", ("i64", words.name), ("i64", "8"))
        with when(~_is_set(job)):
            _fail(f"the kernel {name} is out of memory")
        ir.do(f"store ptr %frame, ptr {word_address(job, _FRAME)}")
        for word, x in ((_FRAME + 1, sizes["tasks"]), (_FRAME + 2, sizes["grain"]), (_OWNERS, 1)):
            store_word(job, word, x)

        slots, threads = index(_scratch("%frame", signature).shape[0]), ir.allocate("i64")
        with when(slots > 1), when(_succeeds("ThreadPool_NumThreads", num_threads=threads)):
            for _ in loop(1, minimum(slots, Value(ir.emit(f"load i64, ptr {threads}"), "int64"))):
                add_to_word(job, _OWNERS, 1)
                with when(~_succeeds("ThreadPool_Schedule", task="@helper", data=job)):
                    add_to_word(job, _OWNERS, -1)
        ir.do(f"call void @work(ptr {job})")
        wait_until(job, _DONE, sizes["tasks"])
        fault = load_word(job, _FAULT)
        ir.do(f"call void @release(ptr {job})")
        for i, buffer in enumerate(ir.current().accesses, 1):
            with when(fault == i):
                _fail(f"the kernel {name} made a stray access to {buffer}")
        _return("null")


def _answer_metadata_query() -> None:
    """XLA first calls a handler with an extension that asks for its version of the interface."""
    extension, struct = ffi.read("%frame", "CallFrame", "extension_start"), "Metadata_Extension"
    with when(_is_set(extension)):
        kind = Value(ffi.read(extension, struct, "extension_base.type"), "int32")
        with when(kind == ffi.METADATA_EXTENSION):
            metadata = ffi.read(extension, struct, "metadata")
            ffi.write(metadata, "Metadata", "api_version.major_version", FFI_MAJOR)
            ffi.write(metadata, "Metadata", "api_version.minor_version", FFI_MINOR)
            ffi.write(metadata, "Metadata", "traits", 0)
            _return("null")
