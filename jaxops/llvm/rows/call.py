"""Runs a program over the slices of an array, from JAX."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxops.core.cpu import Cpu
from jaxops.llvm.codegen.control import loop
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.codegen.tasks import Task
from jaxops.llvm.codegen.values import Index, minimum
from jaxops.llvm.rows.block import MOST_JOINED, PARTS, Block
from jaxops.llvm.rows.plan import Layout, Shape, layout_of, sizes_of

# What one core needs for one pass over an element.
_NANOSECONDS = 0.12


@dataclasses.dataclass(frozen=True)
class Program:
    """A kernel over slices.

    Attributes:
        name: shown in profiles and errors.
        write: writes the passes over one block.
        passes: about how many there are.
        elementwise: the dtype of each result that has the shape of "x".
        per_slice: the dtype of each result that lacks the reduced axes.
        sums: the float32 results that `Elements.add` adds to, each with the name of the operand
            whose shape it has.
        overwritten: an operand with the shape of "x" that is also a result. XLA copies it first
            only if something else still needs it.
    """

    name: str
    write: Callable[[Block], None]
    passes: int
    elementwise: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    per_slice: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sums: Mapping[str, str] = dataclasses.field(default_factory=dict)
    overwritten: str | None = None

    @property
    def joins(self) -> bool:
        """Whether it only reduces. It must then store its results within `Block.joined`."""
        return not (self.elementwise or self.sums or self.overwritten)


def run(
    program: Program,
    cpu: Cpu,
    axes: Shape,
    operands: Mapping[str, Array | None],
    per_slice: Mapping[str, Array | None] | None = None,
) -> dict[str, Array]:
    """Returns a program's results by name. Under `vmap` it is still one call.

    Args:
        program: the kernel.
        cpu: what to compile it for.
        axes: the axes of a slice, in ascending order.
        operands: "x", and arrays of its rank that broadcast to it. "where" is a mask.
        per_slice: arrays with the shape of "x" less the axes. Any operand may be None.
    """

    @jax.custom_batching.custom_vmap
    def call(operands: dict[str, Array], per_slice: dict[str, Array]) -> dict[str, Array]:
        return _launch(program, cpu, axes, operands, per_slice)

    @call.def_vmap
    def _(size: int, mapped: Any, operands: Any, per_slice: Any) -> tuple[Any, Any]:
        whole = {"x", program.overwritten, *program.sums.values(), *per_slice}

        def batched(name: str, x: Array) -> Array:
            if (mapped[0] | mapped[1])[name]:
                return x
            return jnp.broadcast_to(x, (size if name in whole else 1, *x.shape))

        sides = ({name: batched(name, x) for name, x in s.items()} for s in (operands, per_slice))
        results = run(program, cpu, tuple(a + 1 for a in axes), *sides)
        return results, dict.fromkeys(results, True)

    sides = operands, per_slice or {}
    return call(*({name: x for name, x in side.items() if x is not None} for side in sides))


def _launch(
    program: Program,
    cpu: Cpu,
    axes: Shape,
    operands: Mapping[str, Array],
    per_slice: Mapping[str, Array],
) -> dict[str, Array]:
    x = operands["x"]
    layout = layout_of(x.shape, axes, (a.shape for a in operands.values()))
    sizes = sizes_of(
        layout, cpu, passes=program.passes, joins=program.joins, adds=bool(program.sums)
    )
    slices, axis = [layout.shape[a] for a in layout.kept], layout.block_axis
    arrays = {name: a.reshape(layout.merged(a.shape)) for name, a in operands.items()}
    arrays |= {name: a.reshape(slices) for name, a in per_slice.items()}

    results: dict[str, Any] = {
        **{name: ShapeDtypeStruct(layout.shape, t) for name, t in program.elementwise.items()},
        **{name: ShapeDtypeStruct(slices, t) for name, t in program.per_slice.items()},
    }
    shared = frozenset(name for name, like in program.sums.items() if arrays[like].shape[axis] == 1)
    for name in program.sums:  # Each task has sums of its own, so their order is fixed.
        shape = list(layout.shape)
        if name in shared:
            shape[axis] = sizes.shares * (1 if layout.by_rows else cpu.lanes)
        results[name] = jnp.zeros(shape, jnp.float32)
    large = list(program.elementwise)
    if program.overwritten:
        large.append(program.overwritten)
        # XLA copies a reshaped array before a kernel may overwrite it. Only "x" needs its shape.
        merged = arrays.pop(name := program.overwritten)
        results[name] = lax.optimization_barrier(merged if name == "x" else operands[name])
    if program.joins:  # Two words hold a statistic of any dtype.
        width = -(-min(sizes.block, layout.shape[axis]) // cpu.lanes) * cpu.lanes
        waiting = max(sizes.groups * (sizes.parts - 1), 1)
        results[PARTS] = ShapeDtypeStruct((waiting, MOST_JOINED, 2 * width), jnp.uint32)

    found = launch(
        program.name,
        functools.partial(_write_task, program, layout, shared),
        cpu,
        arrays,
        results,
        tasks=sizes.groups * sizes.parts,
        nanoseconds=x.size * program.passes * _NANOSECONDS,
        **sizes._asdict(),
    )
    kept = [n for a, n in enumerate(x.shape) if a not in axes]
    outputs = {name: found[name].reshape(x.shape) for name in large}
    outputs |= {name: found[name].reshape(kept) for name in program.per_slice}
    for name, like in program.sums.items():
        summed = [a for a, n in enumerate(arrays[like].shape) if n == 1]
        outputs[name] = found[name].sum(summed).reshape(operands[like].shape)
    return outputs


def _write_task(program: Program, layout: Layout, shared: frozenset[str], task: Task) -> None:
    sizes, x = task.sizes, task.buffers["x"]
    if name := program.overwritten:
        task.buffers[name] = dataclasses.replace(
            task.buffers[name], shape=x.shape, strides=x.strides, traced_shape=x.traced_shape
        )
    part, rest = task.number // sizes["groups"], task.number % sizes["groups"]
    # Neighbouring tasks take neighbouring memory.
    places: dict[int, Index] = {}
    for a in reversed(layout.kept):
        size = sizes["shares"] if a == layout.block_axis else x.shape[a]
        places[a], rest = rest % size, rest // size
    share: Any = places.pop(layout.block_axis)
    start = share * sizes["share"]
    stop = minimum(start + sizes["share"], x.shape[layout.block_axis])
    for first in loop(start, stop, sizes["block"]):
        count = minimum(stop - first, sizes["block"])
        program.write(Block(task, layout, shared, places, share, first, count, part))
