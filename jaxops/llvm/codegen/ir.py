"""The text of the LLVM module that is being written. Everything else in the language emits here."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Iterator

from jaxops.core.cpu import Cpu


@dataclasses.dataclass
class Module:
    """A module, and the state of the function that is open in it.

    Attributes:
        accesses: in checked mode, the name of the buffer that each numbered fault refers to.
        fault: in checked mode, the address of the open function's latest fault.
    """

    cpu: Cpu
    definitions: dict[str, str] = dataclasses.field(default_factory=dict)
    allocations: list[str] = dataclasses.field(default_factory=list)
    body: list[str] = dataclasses.field(default_factory=list)
    numbers: Iterator[int] = dataclasses.field(default_factory=itertools.count)
    accesses: list[str] = dataclasses.field(default_factory=list)
    fault: str = ""

    def text(self) -> str:
        return "\n".join([f'target triple = "{self.cpu.triple}"', *self.definitions.values()])


_module: contextvars.ContextVar[Module] = contextvars.ContextVar("jaxops_module")
current = _module.get


@contextlib.contextmanager
def module(cpu: Cpu) -> Iterator[Module]:
    """Opens a module for this thread."""
    token = _module.set(Module(cpu))
    try:
        yield current()
    finally:
        _module.reset(token)


@contextlib.contextmanager
def function(name: str, result: str, *parameters: str) -> Iterator[None]:
    """Defines a function whose parameters are pointers. One with a result must return it."""
    m = current()
    m.allocations, m.body = [], []
    yield
    signature = f"{result} @{name}({', '.join(f'ptr {p}' for p in parameters)})"
    end = "ret void" if result == "void" else "unreachable"
    lines = "\n".join([*m.allocations, *m.body, end])
    m.definitions[name] = f"define {signature} noinline nounwind {{\n{lines}\n}}"


def fresh(prefix: str) -> str:
    """Returns a name that is new in the module."""
    return f"{prefix}{next(current().numbers)}"


def do(instruction: str) -> None:
    """Appends an instruction that has no result, or a label."""
    current().body.append(instruction)


def emit(instruction: str) -> str:
    """Appends an instruction, and returns the name of its result."""
    m = current()
    name = f"%v{next(m.numbers)}"
    m.body.append(f"{name} = {instruction}")
    return name


def call(name: str, result: str, *arguments: tuple[str, str]) -> str:
    """Calls an intrinsic, or a function of the C library, with (type, name) arguments."""
    types = ", ".join(kind for kind, _ in arguments)
    current().definitions.setdefault(name, f"declare {result} @{name}({types})")
    instruction = f"call {result} @{name}({', '.join(map(' '.join, arguments))})"
    if result != "void":
        return emit(instruction)
    do(instruction)
    return ""


def allocate(kind: str) -> str:
    """Returns the address of a small object on the stack."""
    name = fresh("%s")
    current().allocations.append(f"{name} = alloca {kind}")
    return name


def offset(pointer: str, element: str, count: str, index_type: str = "i64") -> str:
    """Returns the address so many elements on. It may lie anywhere, as a prefetch's does."""
    return emit(f"getelementptr {element}, ptr {pointer}, {index_type} {count}")


def fence(vector: object) -> None:
    """Keeps loads from moving across, since LLVM would start so many early that registers spill.

    On Arm it would put off the arithmetic instead, so there `vector` must be ready too.
    """
    waits = current().cpu.has("neon") and current().cpu.lanes == 4
    do(f'call void asm sideeffect "", "{"w," * waits}~{{memory}}"({vector if waits else ""})')
