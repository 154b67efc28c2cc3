"""The table of back ends, and what an op's implementation on one of them consists of."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from jax import Array

from jaxops.core import verdict
from jaxops.core.cpu import target_cpu
from jaxops.core.device import target_gpu
from jaxops.core.origin import Origin

Implementation: TypeAlias = Literal["pallas", "llvm", "xla", "reference"]
C = TypeVar("C")


class Target(NamedTuple):
    """What only the whole program tells about a call.

    Attributes:
        platform: "cpu", "cuda" or "other".
        partitioned: whether the compiler splits the code over devices by itself. It cannot do so
            along an axis that a loop walks or that is cut into parts, nor for a custom call.
        origin: where the first operand comes from.
        exported: whether the program is for `jax.export`, and so must run without jaxops.
    """

    platform: str
    partitioned: bool = False
    origin: Origin = Origin.STORED
    exported: bool = False

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"


@dataclasses.dataclass(frozen=True)
class Passes(Generic[C]):
    """One op's implementation on one back end.

    Attributes:
        call: a class whose fields are the operands and options that the implementation knows. It
            may also have `wanted` (the names of the operands whose gradient is needed), `on_cpu`,
            any field of `Target`, and any that its back end's `probe` gives.
        forward: returns the op's outputs.
        backward: takes the call, the outputs and their cotangents (None for an unused output).
            Returns the wanted gradients by name, in the operands' shapes.
        unsupported_reason: returns why it cannot take a call, or None.
        slower_reason: returns why it is passed over unless it is asked for, or None.
        differentiable_forward: the forward pass in plain JAX, if the reference is too costly for
            that. See `core.autodiff`.
        gathers: whether a sharding rule could gather an axis that XLA would leave split. Unless
            the call names it, such a kernel stays out of a program that the compiler shards.
    """

    call: Callable[..., C]
    forward: Callable[[C], Sequence[Array]]
    backward: Callable[[C, Any, Any], Mapping[str, Array]] | None = None
    unsupported_reason: Callable[[C], str | None] = lambda _: None
    slower_reason: Callable[[C], str | None] = lambda _: None
    differentiable_forward: Callable[[C], Sequence[Array]] | None = None
    gathers: bool = False


@dataclasses.dataclass(frozen=True)
class Backend:
    """One row of the table.

    Attributes:
        name: the value of `implementation` that selects it.
        absent: what `explain` says of an op that has no implementation on it.
        probe: returns why it is unavailable, or else fields for its calls that describe the
            machine. With a true `interpret` among them, it runs on any platform.
        platform: the one platform on which it runs, or None for any.
        custom_call: whether XLA sees a custom call, which needs a sharding rule.
        exportable: whether an exported program may hold it.
        replaceable: whether XLA may stand in where a program can hold no sharding rule. If not,
            the rule is worth a miss of the persistent compilation cache.
    """

    name: Implementation
    absent: str = ""
    probe: Callable[[], Mapping[str, Any] | str] = dict
    platform: str | None = None
    custom_call: bool = False
    exportable: bool = True
    replaceable: bool = True


def _probe_gpu() -> Mapping[str, Any] | str:
    gpu = target_gpu()
    return gpu if isinstance(gpu, str) else gpu._asdict() | {"verdict": verdict.failure}


def _probe_cpu() -> Mapping[str, Any] | str:
    cpu = target_cpu()
    return cpu if isinstance(cpu, str) else {"cpu": cpu}


# In the order in which a call tries them.
BACKENDS: Mapping[Implementation, Backend] = {
    backend.name: backend
    for backend in (
        Backend(
            "pallas",
            "this op has no Pallas kernel",
            _probe_gpu,
            platform="cuda",
            custom_call=True,
            replaceable=False,
        ),
        Backend(
            "llvm",
            "this op has no CPU kernel",
            _probe_cpu,
            platform="cpu",
            custom_call=True,
            exportable=False,
        ),
        Backend("xla", "the formula is as fast"),
        Backend("reference"),
    )
}
