"""The kernel: each block runs a program on its tiles. No block reads what another writes."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.launch import launch
from pallas_kernels.skeleton.plan import Plan
from pallas_kernels.skeleton.program import (
    POSITION,
    SUM,
    Group,
    Members,
    Program,
    Stage,
    State,
    Values,
)
from pallas_kernels.skeleton.window import Window, load, store

_BLOCK = "block"
# A staged tile leaves room for few blocks, so each must have more loads in flight.
_STAGING_CHUNKS = 2


def is_whole(plan: Plan, x: Any) -> bool:
    """Returns whether `x` has its own value for every element of a tile."""
    space = plan.space
    return all(x.shape[d] == space.shape[d] for d in (space.reduced, space.across))


def as_value(x: Array) -> Array:
    """Gives an operand the type in which a program sees it."""
    return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def call(
    program: Program,
    plan: Plan,
    operands: Values,
    types: Mapping[str, Any],
    *,
    interpret: bool,
) -> dict[str, Array]:
    """Launches one kernel.

    Args:
        program: what to run. If the plan splits slices, its stages see only their block's share.
        plan: how to cover the space.
        operands: in the space's dimensions. A boolean one is a mask.
        types: the type of each output.
        interpret: whether to run on the CPU.

    Returns:
        The outputs: per slice, [splits, *batch, slices]; summed, [tile blocks, *batch, length];
        and per element, in the space's shape.
    """
    *batch, splits, tile_blocks = plan.grid
    shapes = dict.fromkeys(types, plan.space.shape)
    shapes |= dict.fromkeys(program.per_slice, (splits, *batch, plan.slices))
    shapes |= dict.fromkeys(program.summed_to, (tile_blocks, *batch, plan.length))

    masks = {name for name, x in operands.items() if x.dtype == jnp.bool_}
    inputs = {name: x.astype(jnp.int8) if name in masks else x for name, x in operands.items()}
    longest_chunk = min(plan.chunk_length + plan.step, plan.padded_length)
    sums = {
        name: plgpu.SMEM(plan.tile_shape(longest_chunk), jnp.float32) for name in program.summed_to
    }
    copies = {
        name: plgpu.SMEM(plan.tile_shape(plan.padded_length), x.dtype)
        for name, x in inputs.items()
        if plan.staged and is_whole(plan, x)
    }

    def body(*refs: Any) -> None:
        remaining = iter(refs)
        named = [
            {name: next(remaining) for name in names} for names in (inputs, types, copies, sums)
        ]
        _Block(program, plan, masks, *named).run()

    outputs = launch(
        body,
        name=program.name,
        out_type=[jax.ShapeDtypeStruct(shapes[name], dtype) for name, dtype in types.items()],
        # One axis, because only one may exceed 65,535.
        grid={_BLOCK: math.prod(plan.grid)},
        scratch_types=[*copies.values(), *sums.values()],
        interpret=interpret,
        # Layouts are given, never inferred: the width of every load depends on them.
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )(*inputs.values())
    return dict(zip(types, outputs, strict=True))


class _Lazy(Mapping[str, Array]):
    """Values that are loaded when a program first asks for them."""

    def __init__(self, names: list[str], fetch: Callable[[str], Array]) -> None:
        self._names, self._fetch = names, functools.cache(fetch)

    def __getitem__(self, name: str) -> Array:
        return self._fetch(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Block:
    """One block's references and its place in the grid."""

    def __init__(self, program: Program, plan: Plan, masks: set[str], *refs: dict[str, Any]):
        self.program, self.plan, self.masks = program, plan, masks
        self.inputs, self.outputs, self.copies, self.sums = refs
        place: list[Any] = []
        rest = lax.axis_index(_BLOCK)
        for size in reversed(plan.grid):
            place.insert(0, lax.rem(rest, size) if size > 1 else 0)
            rest = lax.div(rest, size)
        *self.batch, self.split, self.tile_block = place

    def run(self) -> None:
        plan = self.plan
        if self.sums:
            self._sweep(plan, 0, self._clear_sums)
        tiles = pl.cdiv(plan.slices, plan.width)
        if tiles == plan.tile_blocks:
            self._run_tile(self.tile_block)
        else:
            first = self.tile_block * plan.block_tiles
            end = jnp.where(
                self.tile_block == plan.tile_blocks - 1, tiles, first + plan.block_tiles
            )
            pl.loop(first, end)(self._run_tile)
        if self.sums:
            self._sweep(plan, 0, self._write_sums)

    def _run_tile(self, tile: Any) -> None:
        plan, program = self.plan, self.program
        first_slice = tile * plan.width
        if plan.slices % plan.width:
            first_slice = jnp.minimum(first_slice, plan.slices - plan.width)

        held: dict[str, Array] = {}
        if plan.chunks == 1:
            window = _last_window(plan, self.batch, first_slice)
            held = {n: window.read(ref) for n, ref in self.inputs.items() if is_whole(plan, ref)}
        elif plan.staged:
            wide = dataclasses.replace(plan, chunk_steps=_STAGING_CHUNKS * plan.chunk_steps)
            self._sweep(wide, first_slice, self._stage)

        known: dict[str, Array] = {}
        values = functools.partial(self._values, held, known)
        for stage in program.stages:
            known.update(stage.finish(self._reduce(stage, first_slice, values)))
        for name in program.per_slice:
            index = (self.split, *self.batch, pl.ds(first_slice, plan.width))
            store(self.outputs[name].at[index], known[name])
        if program.per_element:
            self._sweep(plan, first_slice, lambda window: self._map(window, values(window), tile))

    def _values(self, held: Values, known: Values, window: Window) -> Values:
        def fetch(name: str) -> Array:
            if name == POSITION:
                return window.positions()
            if name in known:
                return window.spread(known[name])
            if name in held:
                x = held[name]
            elif name in self.copies:
                x = load(window.slot(self.copies[name], window.start), window.layout)
            else:
                x = window.read(self.inputs[name])
            return x.astype(jnp.int32) != 0 if name in self.masks else as_value(x)

        return _Lazy([POSITION, *known, *self.inputs], fetch)

    def _reduce(self, stage: Stage, first_slice: Any, values: Callable[[Window], Values]) -> State:
        """Returns the state of each slice of a tile, or of this block's share of it."""
        plan, (identity, collapse) = self.plan, stage.combiner
        if plan.chunks == 1:
            window = _last_window(plan, self.batch, first_slice)
            return collapse(Group(window.by_slice(stage.lift(values(window)))))

        def absorb(window: Window, *state: Any) -> State:
            return collapse(Group(Members(state), window.by_thread(stage.lift(values(window)))))

        step = Window(plan, self.batch, first_slice, 0, plan.step)
        state = self._sweep(plan, first_slice, absorb, tuple(map(step.full, identity)))
        return collapse(Group(step.by_slice(state)))

    def _sweep(
        self, plan: Plan, first_slice: Any, visit: Callable[..., Any], state: State = ()
    ) -> State:
        """Calls `visit(window, *state)`, which returns the next state, on the block's chunks."""

        def visit_whole(chunk: Any, state: State) -> State:
            window = Window(
                plan, self.batch, first_slice, chunk * plan.chunk_length, plan.chunk_length
            )
            return visit(window, *state) or ()

        def visit_last(state: State) -> State:
            return visit(_last_window(plan, self.batch, first_slice), *state) or ()

        if plan.chunks == 1:
            return visit_last(state)
        even = plan.length % plan.chunk_length == 0
        whole_chunks = plan.chunks if even else plan.chunks - 1
        first = self.split * plan.block_chunks
        end = jnp.minimum(first + plan.block_chunks, whole_chunks)
        state = lax.fori_loop(first, end, visit_whole, state)
        if even:
            return state
        if plan.splits == 1:
            return visit_last(state)
        return lax.cond(self.split == plan.splits - 1, visit_last, lambda state: state, state)

    def _stage(self, window: Window) -> None:
        # A store is fenced by barriers, so all the loads go first.
        loaded = {name: window.read(self.inputs[name]) for name in self.copies}
        for name, x in loaded.items():
            store(window.slot(self.copies[name], window.start), x)

    def _map(self, window: Window, values: Values, tile: Any) -> None:
        assert self.program.per_element
        for name, y in self.program.per_element(values).items():
            if name not in self.sums:
                window.write(self.outputs[name], y)
                continue
            if self.plan.slices % self.plan.width:
                y = jnp.where(window.slices() >= tile * self.plan.width, y, 0.0)
            slot = window.slot(self.sums[name], 0)
            store(slot, load(slot, window.layout) + y)

    def _clear_sums(self, window: Window) -> None:
        for ref in self.sums.values():
            store(window.slot(ref, 0), window.full(0.0))

    def _write_sums(self, window: Window) -> None:
        for name, ref in self.sums.items():
            line = window.reduce(SUM, load(window.slot(ref, 0), window.layout), 1 - self.plan.axis)
            window.write_line(self.outputs[name].at[self.tile_block, *self.batch], line)


def _last_window(plan: Plan, batch: list[Any], first_slice: Any) -> Window:
    start, overhang = (plan.chunks - 1) * plan.chunk_length, plan.length % plan.step
    return Window(plan, batch, first_slice, start, plan.length - overhang - start, overhang > 0)
