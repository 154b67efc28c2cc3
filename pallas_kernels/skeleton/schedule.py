"""Runs a program in as few passes over memory as its slices allow."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import custom_vmap

from pallas_kernels.gpus import Capability, Limits, limits
from pallas_kernels.skeleton import kernel
from pallas_kernels.skeleton import plan as plans
from pallas_kernels.skeleton.plan import Plan
from pallas_kernels.skeleton.program import POSITION, Group, Members, Program, Stage, Values
from pallas_kernels.skeleton.space import Shape, Space, space_of


def run(
    program: Program,
    operands: dict[str, Array | None],
    axes: Shape,
    capability: Capability,
    interpret: bool,
) -> dict[str, Array]:
    """Returns a program's outputs by name. Those per slice keep the reduced axes, with size 1.

    Args:
        program: what to run.
        operands: arrays of one rank that broadcast together, or None for one that is absent.
        axes: the axes of a slice, for which `space.unsupported_shape` has no objection.
        capability: the GPU to plan for.
        interpret: whether to run on the CPU.
    """

    @custom_vmap
    def unmapped(*arrays: Array) -> dict[str, Array]:
        named = dict(zip(present, arrays, strict=True))
        shapes = [x.shape for x in arrays] + list(program.summed_to.values())
        space = space_of(shapes, axes)
        # Python's numbers would otherwise be 64 bits wide inside the kernel.
        with jax.enable_x64(False):
            return _Schedule(space, named, limits(capability), interpret).run(program)

    # The rule of `launch` would give each example blocks of its own, however small it is.
    @unmapped.def_vmap
    def _(size: int, mapped: Sequence[bool], *arrays: Array) -> tuple[Any, Any]:
        stacked = {n: x if m else x[None] for n, x, m in zip(present, arrays, mapped, strict=True)}
        summed_to = {name: (size, *shape) for name, shape in program.summed_to.items()}
        batched = dataclasses.replace(program, summed_to=summed_to)
        if size > 0:
            outputs = run(batched, dict(stacked), tuple(a + 1 for a in axes), capability, interpret)
        else:
            example = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in stacked.values()]
            shapes = jax.eval_shape(unmapped, *example)
            outputs = {name: jnp.zeros((0, *y.shape), y.dtype) for name, y in shapes.items()}
        return outputs, dict.fromkeys(outputs, True)

    present = {name: x for name, x in operands.items() if x is not None}
    return unmapped(*present.values())


class _Schedule:
    """Chooses and launches the kernels of one call. Results of stages join its operands."""

    def __init__(self, space: Space, operands: Values, gpu: Limits, interpret: bool) -> None:
        self.space, self.gpu, self.interpret = space, gpu, interpret
        self.operands = {name: space.merge(x) for name, x in operands.items()}
        # The widest of the largest operands sets the vector: narrower ones get narrower loads.
        self.itemsize = max((x.size, x.dtype.itemsize) for x in self.operands.values())[1]

    def run(self, program: Program) -> dict[str, Array]:
        space = self.space
        # Sums across a tile are begun in the kernel. Any others are left to XLA.
        across_tiles = {
            name: shape
            for name, shape in program.summed_to.items()
            if space.merged(shape)[space.across] < space.shape[space.across]
        }
        outputs = self._passes(dataclasses.replace(program, summed_to=across_tiles))

        reduced = space.groups[space.reduced]
        slice_shape = tuple(1 if a in reduced else n for a, n in enumerate(space.original))
        shapes = dict.fromkeys(program.per_slice, slice_shape) | dict(program.summed_to)
        for name, shape in program.summed_to.items():
            summed = [d for d, size in enumerate(space.merged(shape)) if size == 1]
            outputs[name] = outputs[name].sum(summed)
        return {name: y.reshape(shapes.get(name, space.original)) for name, y in outputs.items()}

    def _passes(self, program: Program) -> dict[str, Array]:
        space, gpu = self.space, self.gpu
        if plan := plans.in_registers(space, self.itemsize):
            return self._launch(program, plan)
        streamed = plans.split(space, self.itemsize, gpu)
        held = sum(x.dtype.itemsize for x in self.operands.values() if kernel.is_whole(streamed, x))
        staged = plans.in_shared_memory(space, self.itemsize, held, gpu)
        one_sweep = len(program.stages) + bool(program.per_element) == 1
        if staged and not one_sweep and not program.summed_to:
            return self._launch(program, staged)

        if staged and len(program.stages) > 1:
            stages = Program(f"{program.name}_statistics", program.stages)
            self.operands |= self._launch(self._with_all_results(stages), staged)
        else:
            name = f"{program.name}_statistics" if program.per_element else program.name
            for stage in program.stages:
                self.operands |= self._stream(name, stage, streamed)
        outputs = {name: self.operands[name] for name in program.per_slice}
        if program.per_element:
            outputs |= self._launch(dataclasses.replace(program, stages=(), per_slice=()), streamed)
        return outputs

    def _stream(self, name: str, stage: Stage, plan: Plan) -> Values:
        """Runs a stage in a kernel of its own. XLA combines the states of a split slice."""
        if plan.splits == 1:
            return self._launch(self._with_all_results(Program(name, [stage])), plan)
        parts = [f"part{i}" for i in range(len(stage.combiner.identity))]
        unfinished = stage._replace(finish=lambda state: dict(zip(parts, state, strict=True)))
        partial = self._call(Program(name, [unfinished], parts), plan)
        members = Members(tuple(partial.values()), lambda operator, x: operator.along(x, axis=0))
        results = stage.finish(stage.combiner.collapse(Group(members)))
        return {key: jnp.expand_dims(y, self.space.reduced) for key, y in results.items()}

    def _launch(self, program: Program, plan: Plan) -> dict[str, Array]:
        """Runs a program in one kernel. The outputs have the space's dimensions."""
        space = self.space
        outputs = self._call(program, plans.summing(plan, self.gpu) if program.summed_to else plan)
        for name in program.per_slice:
            outputs[name] = jnp.expand_dims(outputs[name][0], space.reduced)
        for name in program.summed_to:
            outputs[name] = jnp.moveaxis(outputs[name], (0, -1), (space.across, space.reduced))
        return outputs

    def _call(self, program: Program, plan: Plan) -> dict[str, Array]:
        of_stages, of_elements = self._types(program)
        types = {name: of_stages[name] for name in program.per_slice} | of_elements
        return kernel.call(program, plan, self.operands, types, interpret=self.interpret)

    def _with_all_results(self, program: Program) -> Program:
        return dataclasses.replace(program, per_slice=tuple(self._types(program)[0]))

    def _types(self, program: Program) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the types of the stages' results, and of the outputs per element."""

        def on_scalars() -> tuple[Values, Values]:
            known: dict[str, Array] = {}
            for stage in program.stages:
                known.update(stage.finish(tuple(map(jnp.asarray, stage.combiner.identity))))
            given = {
                name: kernel.as_value(jnp.zeros((), x.dtype)) for name, x in self.operands.items()
            }
            given[POSITION] = jnp.int32(0)
            # An ordered dictionary keeps the outputs in the order in which they are computed.
            mapped = program.per_element(given | known) if program.per_element else {}
            return known, collections.OrderedDict(mapped)

        of_stages, of_elements = jax.tree.map(lambda y: y.dtype, jax.eval_shape(on_scalars))
        return of_stages, dict(of_elements)
