"""`lstm`, `gru` and `rnn` on the CPU's kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core import cpu as host
from jaxops.core.backends import Passes
from jaxops.core.cpu import Cpu
from jaxops.llvm import arrays
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.teams import counters
from jaxops.llvm.codegen.tile import tile_shape
from jaxops.llvm.recurrent import backward, forward, sums
from jaxops.llvm.recurrent.group import ROWS, Form
from jaxops.llvm.recurrent.panels import nanoseconds, packed, strip_width
from jaxops.numerics.recurrent import Layer, Stage, describe

# In nanoseconds of a step: the work that repays one more member's meeting with the others.
_WORTH_A_MEMBER = 1500
# Each member reads the claims of all others in each phase.
_MOST_MEMBERS = 16
# A weight of more numbers than this takes long to pack. Each step saves as much as so many more
# sequences would, and so many steps of a sequence repay the packing.
_SMALL_WEIGHT, _STEP_ROWS, _FEWEST_STEPS = 2**14, 4, 96


@dataclasses.dataclass(frozen=True, kw_only=True)
class Call(Layer):
    """A layer, and the processor."""

    cpu: Cpu

    @property
    def form(self) -> Form:
        stages = self.arranged()[0]
        gates = tuple(jax.tree.leaves(stage)[0].shape[1] // self.size for stage in stages)
        recurrent = tuple(i for i, stage in enumerate(stages) if stage.weight_h is not None)
        cell = describe(self.cell, self.activations)
        return Form(cell, gates, recurrent, self.size, self.reverse)

    @property
    def lengths(self) -> Array:
        if self.valid is None:
            return jnp.full(len(self.x), self.x.shape[1], jnp.int32)
        return self.valid.sum(1, dtype=jnp.int32)


def _unsupported_reason(call: Call) -> str | None:
    return arrays.unsupported_reason(x=call.x, h=call.h, c=call.c)


def _slower_reason(call: Call) -> str | None:
    batch, steps, _ = call.x.shape
    few = steps * (batch + _STEP_ROWS) < _FEWEST_STEPS
    if steps == 1 or (few and call.weight_x.size + call.weight_h.size > _SMALL_WEIGHT):
        return "so few steps do not repay packing the weights"
    return None


def _launch(
    call: Call, name: str, kernel: Callable[..., None], operands: Arrays, results: Arrays
) -> Arrays:
    """Splits the batch into groups, and the cores that are left among each group's units."""
    batch, cpu, cores = len(operands["lengths"]), call.cpu, host.cores()
    teams = max(min(cores, batch // tile_shape(cpu)[0]), 1)
    rows = -(-batch // (teams * -(-batch // (teams * ROWS))))
    teams, strips = -(-batch // rows), -(-call.size // strip_width(cpu, call.size))
    step = nanoseconds(cpu, rows + 1, call.weight_h.size)  # Reading the weight is one more row.
    members = max(min(cores // teams, strips, int(step // _WORTH_A_MEMBER), _MOST_MEMBERS), 1)
    work = {"counters": counters(teams, members)}
    if kernel is forward.kernel:
        work["gates"] = _floats(
            teams, strips, sum(call.form.gates), ROWS, strip_width(cpu, call.size)
        )
    found = launch(
        name,
        functools.partial(kernel, call.form),
        cpu,
        operands,
        results | work,
        tasks=teams * members,
        nanoseconds=2 * teams * step * call.x.shape[1],
        rows=rows,
    )
    return {key: found[key] for key in results}


def _floats(*shape: int) -> Any:
    return ShapeDtypeStruct(shape, jnp.float32)


def _weights(call: Call, transposed: bool) -> Arrays:
    """Returns the recurrent weights as panels, and the vectors."""
    stages, vectors = call.arranged()
    weights = {f"weight_h.{i}": (stage.weight_h, call.size) for i, stage in enumerate(stages)}
    weights["projection"] = call.projection, call.h.shape[1]
    found = {
        name: packed(call.cpu, x.T, len(x)) if transposed else packed(call.cpu, x, size)
        for name, (x, size) in weights.items()
        if x is not None
    }
    return found | {"vectors": jnp.stack(vectors) if vectors else None}


def _saved_sizes(call: Call) -> dict[str, int]:
    states = {f"saved {name}": x.shape[1] for name, x in zip("hc", call.state, strict=False)}
    return states | {f"saved gates.{i}": n * call.size for i, n in enumerate(call.form.gates)}


def _has_inner(call: Call) -> bool:
    return call.projection is not None or len(call.form.recurrent) > 1


def _forward(call: Call) -> list[Array]:
    saved, steps = _saved_sizes(call) if call.saving else {}, call.x.shape[1]
    names = "hidden", *"hc"[: len(call.state)], *saved

    def run(batched: Arrays, shared: Arrays) -> Arrays:
        batch, size = batched["h"].shape
        results = {name: batched[name] for name in "hc" if name in batched}
        results |= {"hidden": _floats(batch, steps, size), "fed": jnp.stack([batched["h"]] * 2)}
        results |= {name: _floats(steps, batch, n) for name, n in saved.items()}
        if _has_inner(call):
            results["inner"] = _floats(batch, call.size)
        operands = {name: batched[name] for name in ("x", "lengths")} | shared
        found = _launch(call, "recurrent", forward.kernel, operands, results)
        return {name: found[name] for name in names}

    bias = jnp.zeros_like(call.weight_x[0]) if call.bias is None else call.bias
    inputs = {"weight_x": call.weight_x, "bias": bias[None]}
    shared = {name: packed(call.cpu, x, call.size) for name, x in inputs.items()}
    batched = {"x": call.x, "lengths": call.lengths, "h": call.h, "c": call.c}
    found = as_one_batch(run, batched, shared | _weights(call, False), dict.fromkeys(saved, 1))
    return [found[name] for name in names]


def _through_time(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> Arrays:
    states, gates = call.saved(outputs)
    saved = dict(zip(_saved_sizes(call), (*states, *gates), strict=True))
    by_step = {f"d_gates.{i}": z.shape[2] for i, z in enumerate(gates)}
    if _has_inner(call):
        by_step["inner"] = call.size
    if call.projection is not None:
        by_step["d_projected"] = call.h.shape[1]

    def run(batched: Arrays, shared: Arrays) -> Arrays:
        batch, steps, _ = batched["d_hidden"].shape
        results: Arrays = {name: batched[name] for name in ("d_h", "d_c") if name in batched}
        operands = {name: x for name, x in batched.items() if name not in results} | shared
        results |= {name: _floats(steps, batch, n) for name, n in by_step.items()}
        if shared["vectors"] is not None:
            results["d_vectors"] = jnp.zeros((batch, *shared["vectors"].shape), jnp.float32)
        return _launch(call, "recurrent_backward", backward.kernel, operands, results)

    given = zip(("d_hidden", "d_h", "d_c"), call.filled(outputs, cotangents), strict=False)
    batched = saved | dict(given) | {"lengths": call.lengths}
    return as_one_batch(run, batched, _weights(call, True), dict.fromkeys(saved | by_step, 1))


def _backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Any]:
    found, stages = _through_time(call, outputs, cotangents), call.arranged()[0]
    summed = functools.partial(sums.weight_gradient, call.cpu, call.lengths)
    d_stages, of_inputs, fed = [], [], call.saved(outputs)[0][0]
    for i, (weight_x, weight_h, bias) in enumerate(stages):
        d, d_weight_x, d_weight_h, d_bias = found[f"d_gates.{i}"], None, None, None
        if weight_x is not None:
            d_weight_x, d_bias = summed(call.x, d, batch_first=True)
            of_inputs.append(d)
        if weight_h is not None:
            d_weight_h, fed = summed(fed, d)[0], found.get("inner", fed)
        d_stages.append(Stage(d_weight_x, d_weight_h, None if bias is None else d_bias))
    d_vectors = tuple(found["d_vectors"].sum(0)) if "d_vectors" in found else ()
    gradients = call.weight_gradients(d_stages, d_vectors)
    if call.projection is not None:
        gradients["projection"] = summed(found["inner"], found["d_projected"])[0]
    gradients["x"] = sums.input_gradient(call.cpu, call.lengths, of_inputs, call.weight_x)
    return gradients | {"h": found["d_h"], "c": found.get("d_c")}


PASSES = Passes(Call, _forward, _backward, _unsupported_reason, _slower_reason)
