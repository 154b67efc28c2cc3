"""`paged_attention` on the CPU's kernels."""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm.attention import decode, forward, plan
from jaxops.llvm.attention.sequence import Options
from jaxops.llvm.codegen.launch import launch

_OPERANDS = (
    *("query", "page_table", "query_starts", "key_start", "key_end"),
    *("sinks", "traced_scale", "key_scale", "value_scale"),
)


@dataclasses.dataclass(frozen=True)
class Call:
    """The fields are those of `reference.attention.paged`. A query sees at most `reach` keys."""

    query: Array
    key_pages: Array
    value_pages: Array
    page_table: Array
    key_start: Array
    key_end: Array
    scale: float
    cpu: Cpu
    query_starts: Array | None = None
    sinks: Array | None = None
    traced_scale: Array | None = None
    key_scale: Array | None = None
    value_scale: Array | None = None
    soft_cap: float | None = None
    reach: int | None = None

    @property
    def operands(self) -> dict[str, Any]:
        pools = {"key": self.key_pages, "value": self.value_pages}
        return pools | {name: getattr(self, name) for name in _OPERANDS}

    @property
    def room(self) -> int:
        return self.page_table.shape[1] * self.key_pages.shape[1]


def _unsupported_reason(call: Call) -> str | None:
    return plan.unsupported_reason(
        call.operands, call.query.shape[-3] * call.query.shape[-2], call.room
    )


def _forward(call: Call) -> tuple[Array, Array]:
    query, cpu, operands, keys = call.query, call.cpu, call.operands, call.reach or call.room
    (queries, heads, size), (key_heads, value_size) = query.shape[-3:], call.value_pages.shape[-2:]
    sequences, group, packed = (
        len(call.page_table),
        heads // key_heads,
        call.query_starts is not None,
    )
    paired = cpu.bfloat16_dot and plan.is_bfloat16(
        query, call.key_pages, call.value_pages, call.key_scale, call.value_scale
    )
    options, few = Options(call.scale, call.soft_cap, paired), plan.few_queries(cpu, group)
    out = ShapeDtypeStruct((*query.shape[:-1], value_size), query.dtype)
    results: dict[str, Any] = {"out": out, "lse": ShapeDtypeStruct(out.shape[:-1], jnp.float32)}
    if packed:  # No kernel writes the rows that belong to no sequence.
        empty = -jnp.inf if call.sinks is None else call.sinks
        lse = jnp.full(out.shape[:-1], empty, jnp.float32)
        results = {"out": jnp.zeros(out.shape, out.dtype), "lse": lse}
    if packed or queries <= few:
        shape = sequences, min(queries, few), heads
        results = decode.run(options, cpu, operands, results, shape, keys)
    if queries > few:
        streams, features = key_heads * (1 if packed else sequences), size + value_size
        rows = plan.block_rows(cpu, queries * group, streams, features)
        blocks = queries * group // rows + sequences if packed else -(-queries * group // rows)
        results = launch(
            "paged_attention",
            functools.partial(forward.packed_kernel if packed else forward.kernel, options),
            cpu,
            operands,
            results,
            tasks=streams * blocks,
            nanoseconds=plan.nanoseconds(cpu, streams * queries * group, keys, features),
            rows=rows,
            blocks=blocks,
            few=few,
        )
    return results["out"], results["lse"]


PASSES = Passes(Call, _forward, unsupported_reason=_unsupported_reason)
