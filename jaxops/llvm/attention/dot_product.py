"""`dot_product_attention` and `flex_attention` on the CPU's kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm.attention import backward, decode, forward, functions, plan
from jaxops.llvm.attention.sequence import Options
from jaxops.llvm.codegen.launch import launch
from jaxops.numerics.attention_gradients import sink_gradient, stored_gradients, summed_like
from jaxops.numerics.mods import Mod

_OPERANDS = (
    *("query", "key", "value", "key_start", "key_end", "bias", "mask", "sinks"),
    *("dropout_seeds", "traced_scale", "key_scale", "value_scale", "blocks"),
)
_TUPLES = ("indices", "mask_arrays", "bias_arrays", "score_arrays")
# Each task sums the gradient of a closed-over array in scratch, with a copy for each lane.
_LARGEST_TRAINED_ARRAY = 2**13
# Below this many rows or keys, the products are the lesser part of the work.
_FEWEST_FOR_AMX = 256


@dataclasses.dataclass(frozen=True)
class Call:
    """`xla.attention.problem.Problem` defines the fields."""

    query: Array
    key: Array
    value: Array
    key_start: Array
    key_end: Array
    scale: float
    heads_first: bool
    unrounded: bool
    cpu: Cpu
    wanted: frozenset[str]
    bias: Array | None = None
    mask: Array | None = None
    sinks: Array | None = None
    dropout_seeds: Array | None = None
    traced_scale: Array | None = None
    key_scale: Array | None = None
    value_scale: Array | None = None
    soft_cap: float | None = None
    dropout_rate: float = 0.0
    reach: int | None = None
    saving: bool = False
    indices: tuple[Array, ...] = ()
    mask_mod: Mod | None = None
    mask_arrays: tuple[Array, ...] = ()
    bias_mod: Mod | None = None
    bias_arrays: tuple[Array, ...] = ()
    score_mod: Mod | None = None
    score_arrays: tuple[Array, ...] = ()
    blocks: Array | None = None
    block_size: int = 1

    @property
    def operands(self) -> dict[str, Any]:
        members = {f"{n}.{i}": x for n in _TUPLES for i, x in enumerate(getattr(self, n))}
        return {name: getattr(self, name) for name in _OPERANDS} | members

    @property
    def options(self) -> Options:
        arrays = self.query, self.key, self.value, self.key_scale, self.value_scale
        given = {name: getattr(self, name) for name in Options._fields if name != "paired"}
        return Options(paired=self.cpu.bfloat16_dot and plan.is_bfloat16(*arrays), **given)

    def times_and_heads(self, x: Array) -> tuple[int, int]:
        return (x.shape[-2], x.shape[-3]) if self.heads_first else (x.shape[-3], x.shape[-2])

    @property
    def batch(self) -> tuple[int, ...]:
        return self.query.shape[:-3]

    @property
    def key_heads(self) -> int:
        return self.times_and_heads(self.key)[1]

    @property
    def rows(self) -> int:
        """The rows of each key head."""
        return math.prod(self.query.shape[-3:-1]) // max(self.key_heads, 1)

    @property
    def keys(self) -> int:
        """The most keys that a query sees."""
        return self.reach or self.times_and_heads(self.key)[0]

    def trained(self, name: str) -> list[int]:
        """Returns which arrays of the "bias" or "score" function need a gradient."""
        count = len(getattr(self, f"{name}_arrays"))
        return [i for i in range(count) if f"{name}_arrays.{i}" in self.wanted]


def _unsupported_reason(call: Call) -> str | None:
    if reason := plan.unsupported_reason(
        call.operands, call.rows, call.times_and_heads(call.key)[0]
    ):
        return reason
    for name in ("mask", "bias", "score"):
        if (mod := getattr(call, f"{name}_mod")) is None:
            continue
        label, trained = "mask_mod" if name == "mask" else "score_mod", call.trained(name)
        if reason := functions.unsupported_reason(mod):
            return f"{label} {reason}"
        if any(mod.jaxpr.constvars[i].aval.size > _LARGEST_TRAINED_ARRAY for i in trained):
            return f"{label} trains an array of over {_LARGEST_TRAINED_ARRAY} numbers"
        if trained or (call.wanted and name == "score"):
            program = functions.derivative(mod, trained)
            if program.jaxpr.constvars:
                return f"the derivative of {label} closes over an array"
            if reason := functions.unsupported_reason(program):
                return f"the derivative of {label} {reason}"
    return None


def _slower_reason(call: Call) -> str | None:
    narrow = plan.is_bfloat16(call.query, call.key, call.value, call.key_scale, call.value_scale)
    if narrow and call.cpu.has("amx-bf16") and min(call.rows, call.keys) >= _FEWEST_FOR_AMX:
        return "XLA multiplies bfloat16 with the processor's AMX tiles"
    return None


def _blocks(call: Call, kept: int, products: int) -> dict[str, Any]:
    """Returns the arguments of `launch` for a kernel whose tasks are blocks."""
    heads = math.prod(call.batch) * call.key_heads
    rows = plan.block_rows(call.cpu, call.rows, heads, kept)
    blocks = -(-call.rows // rows)
    time = plan.nanoseconds(call.cpu, heads * call.rows, call.keys, products)
    return {"tasks": heads * blocks, "nanoseconds": time, "rows": rows, "blocks": blocks}


def _forward(call: Call) -> tuple[Array, Array]:
    query, value_size = call.query, call.value.shape[-1]
    dtype = jnp.float32 if call.unrounded else query.dtype
    results = {
        "out": ShapeDtypeStruct((*query.shape[:-1], value_size), dtype),
        "lse": ShapeDtypeStruct(query.shape[:-1], jnp.float32),
    }
    (queries, heads), features = call.times_and_heads(query), query.shape[-1] + value_size
    # The backward pass must get the very logits that the log-sum-exp came from.
    if queries <= plan.few_queries(call.cpu, heads // call.key_heads) and not call.saving:
        shape = math.prod(call.batch), queries, heads
        found = decode.run(call.options, call.cpu, call.operands, results, shape, call.keys)
    else:
        kernel, sizes = (
            functools.partial(forward.kernel, call.options),
            _blocks(call, features, features),
        )
        found = launch("attention", kernel, call.cpu, call.operands, results, **sizes)
    return found["out"], found["lse"]


def _backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    (out, lse), (d_out, d_lse) = outputs, cotangents
    d_out = (jnp.zeros_like(out) if d_out is None else d_out).astype(call.query.dtype)
    operands = call.operands
    kept = backward.features(call.query.shape[-1], call.value.shape[-1])
    sizes = _blocks(call, kept, kept)
    results = _gradient_results(call, sizes["blocks"])
    sums = [results[name] for name in ("d_key", "d_value", "d_bias") if name in results]
    found = {}
    if results:
        found = launch(
            "attention_backward",
            functools.partial(backward.kernel, call.options),
            call.cpu,
            operands | {"out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse},
            results,
            shared_by_heads="d_bias" in results and results["d_bias"].shape[-3] == 1,
            shared_by_sequences=any(x.shape[:-3] != call.batch for x in sums),
            **sizes,
        )
    gradients = {name.removeprefix("d_"): x for name, x in found.items()}
    gradients = stored_gradients(operands, gradients)
    if "sinks" in call.wanted:
        gradients["sinks"] = sink_gradient(call.sinks, call.heads_first, outputs, (d_out, d_lse))
    if "traced_scale" in call.wanted:
        gradients["traced_scale"] = call.scale * gradients["scale"].sum((-2, -1))[..., None]
    for name in call.wanted:
        if "_arrays." in name:
            shape = *call.batch, *operands[name].shape[len(call.batch) :]
            gradients[name] = gradients[name].sum((-3, -2)).reshape(shape)
    return {
        name: summed_like(operands[name], gradients[name]).astype(operands[name].dtype)
        for name in call.wanted
    }


def _gradient_results(call: Call, blocks: int) -> dict[str, Any]:
    operands, wanted = call.operands, call.wanted
    results: dict[str, Any] = {}
    for name in ("key", "value", "bias"):
        if wanted & {name, f"{name}_scale"}:
            shape, scale = operands[name].shape, operands.get(f"{name}_scale")
            true = shape if scale is None else jnp.broadcast_shapes(shape, (*scale.shape, 1))
            results[f"d_{name}"] = jnp.zeros(true, jnp.float32)
    if "query" in wanted:
        results["d_query"] = ShapeDtypeStruct(call.query.shape, call.query.dtype)
    if "traced_scale" in wanted:
        results["d_scale"] = ShapeDtypeStruct(call.query.shape[:-1], jnp.float32)
    for name in sorted(wanted):
        if "_arrays." in name:
            size = math.prod(operands[name].shape[len(call.batch) :])
            shape = *call.batch, call.key_heads, blocks, size
            results[f"d_{name}"] = ShapeDtypeStruct(shape, jnp.float32)
    return results


PASSES = Passes(Call, _forward, _backward, _unsupported_reason, _slower_reason)
