"""Shows which implementation each call gets, and why."""

import contextvars
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops.core.device import default_platform
from jaxops.enums import DeviceType

_DEVICE_TYPES = {"cpu": DeviceType.CPU_DEVICE, "cuda": DeviceType.CUDA_DEVICE}

# Holds a new number for each `explain`, so that no cached trace hides a call from it.
_explanation_id = jax.make_user_context(None)
_ids = itertools.count(1)


class Choice(NamedTuple):
    """One call: the op, the implementation chosen, and why each earlier one was passed over.

    `device` is where that implementation runs, or None if that is neither a CPU nor a GPU.
    """

    op: str
    implementation: str
    passed_over: Mapping[str, str]
    device: DeviceType | None


class Explanation(tuple[Choice, ...]):
    """The choices made in one trace, in order. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "no jaxops call with a choice of implementation"
        rows = [("op", "implementation", "passed over")]
        for op, implementation, passed_over, _ in self:
            reasons = [f"{name}: {reason}" for name, reason in passed_over.items()] or [""]
            rows += [(op, implementation, reasons[0])] + [("", "", r) for r in reasons[1:]]
        return format_table(rows)


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Lines up the columns of `rows`."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


_choices: contextvars.ContextVar[list[Choice] | None] = contextvars.ContextVar(
    "jaxops_choices", default=None
)


def is_explaining() -> bool:
    """Tells whether an `explain` is listening."""
    return _choices.get() is not None


def record(
    op: str, implementation: str, passed_over: Mapping[str, str], platform: str | None = None
) -> None:
    """Reports a choice to the enclosing `explain`, if there is one. `platform` is a kernel's."""
    choices = _choices.get()
    if choices is not None:
        device = _DEVICE_TYPES.get(platform or default_platform())
        choices.append(Choice(op, implementation, dict(passed_over), device))


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Traces `fn(*args, **kwargs)` without running it, and lists the choices that jaxops makes.

    Arrays and `jax.ShapeDtypeStruct`s among the arguments are traced. Everything else is passed
    as it is, so flags and sizes stay static. Where an XLA lowering has nothing faster than the
    formula, the entry says "reference", even if "xla" was asked for.

    Returns:
        A tuple with an entry for each call, with the fields `op`, `implementation`,
        `passed_over` and `device`. It prints as a table.

    Example:
        >>> x = jnp.ones((4, 2, 8))
        >>> jaxops.explain(jaxops.dot_product_attention, x, x, x, is_causal=True)
        op                     implementation  passed over
        dot_product_attention  llvm            pallas: the default device is cpu, not an NVIDIA GPU
    """
    leaves, tree = jax.tree.flatten((args, kwargs))
    array_types = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, array_types)}

    def traced(tracers: dict[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [tracers.get(i, x) for i, x in enumerate(leaves)])
        fn(*args, **kwargs)

    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        with _explanation_id(next(_ids)):
            jax.eval_shape(traced, arrays)
    finally:
        _choices.reset(token)
    return Explanation(choices)
