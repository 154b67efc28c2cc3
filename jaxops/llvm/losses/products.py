"""`linear_cross_entropy` on the CPU's kernels: the operands' layouts, and the join of the parts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.casts import rounded
from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tile import tile_shape
from jaxops.llvm.losses import chunks
from jaxops.llvm.losses.chunks import CHUNK, PARTIAL, strip_width
from jaxops.llvm.rows import plan
from jaxops.numerics.entropy import Statistics, Tokens, upstream

# With fewer tasks for each core, the last ones would leave cores idle.
_TASKS_PER_CORE = 8
# A thread's scratch grows with the inputs.
_MOST_INPUTS = 2**14
# Fewer tokens do not repay copying the weight. Under `vmap`, each example would copy it again.
_FEWEST_TOKENS = 32


class Call(NamedTuple):
    """`xla.losses.products.Call` defines the fields."""

    x: Array
    weight: Array
    labels: Array
    classes: Array
    size: int
    smoothed: bool
    dtype: Any
    cpu: Cpu
    wanted: frozenset[str]
    bias: Array | None = None
    soft_cap: float | None = None
    scale: Array | None = None
    offset: Array | None = None
    bits: int | None = None

    @property
    def chunks(self) -> int:
        return -(-len(self.weight) // CHUNK)

    def nanoseconds(self, products: int) -> float:
        """Estimates one core's time for so many matmuls."""
        return products * self.x.size * len(self.weight) / (4 * self.cpu.lanes)


def _unsupported_reason(call: Call) -> str | None:
    if call.dtype != jnp.float32:
        return f"the logits are {jnp.dtype(call.dtype)}"
    for name in ("x", "weight") if call.bits is None else ("x", "scale", "offset"):
        x = getattr(call, name)
        if reason := x is not None and plan.unsupported_reason((-1,), **{name: x}):
            return reason
    return f"x has over {_MOST_INPUTS} inputs" if call.x.shape[-1] > _MOST_INPUTS else None


def _slower_reason(call: Call) -> str | None:
    if call.labels.size < _FEWEST_TOKENS or call.chunks < host.cores():
        return "there are too few tokens or classes"
    if call.size <= call.x.shape[-1]:
        return "the logits are no larger than a packed copy of x"
    if call.x.dtype == call.weight.dtype == jnp.bfloat16 and call.cpu.has("avx512bf16"):
        return "XLA multiplies bfloat16 without widening it"
    return None


def _packed(call: Call) -> tuple[Tokens, Array, dict[str, Any]]:
    """Returns the tokens, x in their order, and the operands that both passes take."""
    width = strip_width(call.cpu)
    tokens = Tokens(call.labels, math.lcm(width, tile_shape(call.cpu)[0]))
    x = rounded(tokens.packed(call.x).astype(jnp.float32), call.x.dtype)
    operands = {
        "by_token": x.reshape(-1, width, x.shape[-1]).swapaxes(1, 2),
        "weight": call.weight,
        "scale": call.scale,
        "offset": call.offset,
        "bias": None if call.bias is None else call.bias.astype(jnp.float32),
        "labels": tokens.packed(call.labels, -1) - call.classes[0],
        "count": tokens.count[None],
    }
    return tokens, x, operands


def _forward(call: Call) -> Statistics:
    tokens, x, operands = _packed(call)
    part = -(-call.chunks // (host.cores() * _TASKS_PER_CORE))
    parts = -(-call.chunks // part)
    nothing = jnp.zeros((parts, len(PARTIAL), len(x)), jnp.float32)
    found = launch(
        "linear_cross_entropy",
        functools.partial(chunks.forward, call.bits, call.smoothed, call.soft_cap),
        call.cpu,
        operands,
        {"statistics": nothing.at[:, 0].set(jnp.finfo(jnp.float32).min)},
        tasks=parts,
        nanoseconds=call.nanoseconds(1),
        part=part * CHUNK,
    )
    peaks, totals, picked, shortfalls, classes = found["statistics"].swapaxes(0, 1)
    peak = peaks.max(0)
    shortfall = (shortfalls + (peak - peaks) * classes).sum(0) / len(call.weight)
    log_total = jnp.log((totals * jnp.exp(peaks - peak)).sum(0))
    joined = peak, log_total, picked.sum(0), shortfall if call.smoothed else jnp.zeros_like(peak)
    return Statistics(*map(tokens.unpacked, joined))


def _backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    tokens, x, operands = _packed(call)
    rows = upstream(outputs, cotangents, call.size, call.smoothed)._asdict()
    operands |= {name: tokens.packed(y[..., 0]) for name, y in rows.items() if y is not None}
    width, inputs = strip_width(call.cpu), x.shape[-1]
    by_input = jnp.pad(x, [(0, 0), (0, -inputs % width)]).reshape(len(x), -1, width).swapaxes(0, 1)
    results: dict[str, Any] = {}
    if "x" in call.wanted:
        results["d_x"] = jnp.zeros_like(by_input)
    if "weight" in call.wanted:
        operands["by_input"] = by_input
        results["d_weight"] = ShapeDtypeStruct(call.weight.shape, call.weight.dtype)
    if "bias" in call.wanted:
        results["d_bias"] = ShapeDtypeStruct((len(call.weight),), jnp.float32)
    found = launch(
        "linear_cross_entropy_backward",
        functools.partial(chunks.backward, call.bits, call.soft_cap),
        call.cpu,
        operands,
        results,
        tasks=call.chunks,
        nanoseconds=call.nanoseconds(3),
    )
    if "d_x" in found:
        found["d_x"] = tokens.unpacked(found["d_x"].swapaxes(0, 1).reshape(len(x), -1)[:, :inputs])
    return {name: found[f"d_{name}"].astype(getattr(call, name).dtype) for name in call.wanted}


PASSES = Passes(Call, _forward, _backward, _unsupported_reason, _slower_reason)
