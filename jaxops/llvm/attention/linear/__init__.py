"""`linear_attention` on the CPU's kernels, which go a step at a time."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm.attention import plan
from jaxops.llvm.attention.linear import backward, forward
from jaxops.llvm.attention.linear.strip import CHUNK, strip_shape
from jaxops.llvm.codegen.launch import launch

_OPERANDS = ("query", "key", "value", "log_decay", "beta", "state", "lengths", "resets")
# More of them even out the cores' loads, and each needs memory for a strip's checkpoints.
_WORKERS_PER_CORE = 4


@dataclasses.dataclass(frozen=True)
class Call:
    """`ops.attention.linear` defines the fields."""

    query: Array
    key: Array
    value: Array
    scale: float
    dtype: Any
    state_dtype: Any
    cpu: Cpu
    wanted: frozenset[str]
    log_decay: Array | None = None
    beta: Array | None = None
    state: Array | None = None
    lengths: Array | None = None
    resets: Array | None = None

    @property
    def operands(self) -> dict[str, Array]:
        return {name: x for name in _OPERANDS if (x := getattr(self, name)) is not None}

    def flat(self, x: Array) -> Array:
        """Gives an array one batch axis."""
        batch = self.query.shape[:-3]
        rest = x.shape[len(batch) :]
        return jnp.broadcast_to(x, batch + rest).reshape(-1, *rest)


def _unsupported_reason(call: Call) -> str | None:
    return plan.unsupported_reason(call.operands, 0, 0)


def _nanoseconds(call: Call, value: Array, passes: int) -> float:
    """Reading and writing the state costs about as much as four steps."""
    batch, steps, heads, columns = value.shape
    return passes * batch * (steps + 4) * heads * columns * call.key.shape[-1] / call.cpu.lanes


def _forward(call: Call) -> tuple[Array, Array]:
    operands = {name: call.flat(x) for name, x in call.operands.items() if name != "state"}
    batch, _, heads, columns = (value := operands["value"]).shape
    # The state keeps its batch axes, since XLA would copy a donated one to reshape it.
    shape = *call.query.shape[:-3], heads, call.key.shape[-1], columns
    fresh = ShapeDtypeStruct(shape, jnp.float32)
    results = {
        "output": ShapeDtypeStruct(value.shape, call.dtype),
        "state": fresh if call.state is None else jnp.broadcast_to(call.state, shape),
    }
    found = launch(
        "linear_attention",
        functools.partial(forward.kernel, call.scale, call.state is not None),
        call.cpu,
        operands,
        results,
        tasks=batch * heads * strip_shape(call.cpu, columns, forward.MOST_COLUMNS)[0],
        nanoseconds=_nanoseconds(call, value, 1),
    )
    return found["output"].reshape(shape[:-3] + value.shape[1:]), found["state"]


def _backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    d_output, d_last = cotangents
    d_output = jnp.zeros_like(outputs[0]) if d_output is None else d_output
    operands = jax.tree.map(call.flat, call.operands | {"d_output": d_output, "d_last": d_last})
    (batch, steps, key_heads, size), value = operands["key"].shape, operands["value"]
    heads = value.shape[2]
    strips, width = strip_shape(call.cpu, value.shape[3], backward.MOST_COLUMNS)
    # A key head is cut into parts only to keep the cores busy, since each part has its own sums.
    cores, whole = host.cores(), batch * key_heads
    wanted = 1 if whole % cores == 0 else -(-cores * _WORKERS_PER_CORE // whole)
    head_parts = min(wanted, heads // key_heads)
    strip_parts = min(-(-wanted // head_parts), strips)
    workers = min(whole * head_parts * strip_parts, cores * _WORKERS_PER_CORE)

    def floats(*shape: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct(shape, jnp.float32)

    results = {
        "checkpoints": floats(workers, math.ceil(steps / CHUNK), size, width),
        "d_query": floats(batch, steps, key_heads, head_parts * strip_parts, size),
        "d_key": floats(batch, steps, key_heads, head_parts * strip_parts, size),
        "d_value": ShapeDtypeStruct(value.shape, value.dtype),
    }
    if "log_decay" in call.wanted:
        factors = operands["log_decay"].shape[-1]
        results["d_log_decay"] = floats(batch, steps, heads, strip_parts, factors)
    if call.beta is not None:
        results["d_beta"] = floats(batch, steps, heads, strip_parts, 1)
    if "state" in call.wanted:
        results["d_state"] = floats(*operands["state"].shape)
    found = launch(
        "linear_attention_backward",
        functools.partial(backward.kernel, call.scale),
        call.cpu,
        operands,
        results,
        tasks=workers,
        nanoseconds=_nanoseconds(call, value, 4),
        workers=workers,
        head_parts=head_parts,
        strip_parts=strip_parts,
    )

    def gradient(name: str) -> Array:
        x, like = found[f"d_{name}"], call.operands[name]
        return (
            (x.sum(3) if f"d_{name}" in backward.SUMMED else x)
            .reshape(like.shape)
            .astype(like.dtype)
        )

    return {name: gradient(name) for name in call.wanted}


PASSES = Passes(Call, _forward, _backward, _unsupported_reason)
