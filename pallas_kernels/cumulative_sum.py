"""Running totals along the last axis, in one read. A warp walks along each row."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from pallas_kernels.gpus import Capability, limits
from pallas_kernels.launch import launch
from pallas_kernels.skeleton.plan import Threads
from pallas_kernels.skeleton.space import FLOATS, MAX_EXTENT, too_small, unsupported_type
from pallas_kernels.skeleton.window import load, store

_utils: Any = mgpu.utils
_LANES, _ROWS, _LOAD_BYTES = 32, 4, 16
# The loads that a warp has in flight.
_STEPS_AT_ONCE = 4


class Call(NamedTuple):
    """A call as jaxops names it."""

    x: Array
    axis: int
    capability: Capability
    interpret: bool
    multiprocessors: int | None = None

    @property
    def families(self) -> tuple[str, ...]:
        return ("cumulative sum",)


def unsupported_reason(call: Call) -> str | None:
    """Returns why the kernel cannot take this call, or None."""
    x = call.x
    if math.prod(x.shape[call.axis + 1 :]) != 1:
        return "the axis is not the last"
    if x.size == 0 or not _LANES <= x.shape[call.axis] <= MAX_EXTENT:
        return f"the kernel takes rows of {_LANES} to {MAX_EXTENT} elements"
    return unsupported_type("x", x.dtype, (*FLOATS, "int32"))


def slower_reason(call: Call) -> str | None:
    """Returns why XLA should be the better choice, or None."""
    multiprocessors = call.multiprocessors or limits(call.capability).multiprocessors
    if call.x.size < call.x.shape[call.axis] * _ROWS * multiprocessors:
        return "there are too few rows to fill the GPU"
    return too_small(call.x)


def forward(call: Call) -> tuple[Array]:
    """Returns the totals, in the type of `x`."""
    length = call.x.shape[call.axis]
    count = call.x.size // length
    rows = jnp.pad(call.x.reshape(count, length), [(0, max(_ROWS - count, 0)), (0, 0)])
    # Every load is aligned, and a step is no longer than the row.
    width = math.gcd(length, _LOAD_BYTES // rows.itemsize, 1 << (length // _LANES).bit_length() - 1)
    totals = launch(
        functools.partial(_kernel, Threads((1, _LANES), (_ROWS, 1), width)),
        name="cumulative_sum",
        out_type=jax.ShapeDtypeStruct(rows.shape, rows.dtype),
        grid={"rows": len(rows) // _ROWS},
        interpret=call.interpret,
    )(rows)
    return (totals[:count].reshape(call.x.shape),)


def _kernel(threads: Threads, source: Any, target: Any) -> None:
    count, first = source.shape[0], lax.axis_index("rows") * _ROWS

    def walk(i: Any, _: None = None) -> None:
        _walk(threads, source, target, pl.ds(jnp.minimum(first + i * _ROWS, count - _ROWS), _ROWS))

    if count % _ROWS:  # The last block then slides on to the edge, and writes some totals again.
        lax.fori_loop(0, jnp.where(first + 2 * _ROWS > count, 2, 1), walk, None)
    else:
        walk(0)


def _walk(threads: Threads, source: Any, target: Any, rows: Any) -> None:
    length, shape, layout = source.shape[1], threads.shape, threads.layout
    dtype, step = jnp.int32 if source.dtype == jnp.int32 else jnp.float32, shape[1]
    column = plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=layout)

    def read(start: Any) -> Array:
        return load(source.at[rows, pl.ds(start, step)], layout).astype(dtype)

    def scanned(tile: Array, so_far: Array) -> Array:
        return _scan(tile, layout) + plgpu.layout_cast(
            lax.broadcast_in_dim(so_far, shape, (0,)), layout
        )

    def advance(starts: Sequence[Any], so_far: Array) -> Array:
        for start, tile in zip(starts, [*map(read, starts)], strict=True):
            totals = scanned(tile, so_far)
            store(target.at[rows, pl.ds(start, step)], totals.astype(target.dtype))
            so_far = jnp.where(column == step - 1, totals, 0).sum(1, dtype)
        return so_far

    turn, rest = _STEPS_AT_ONCE * step, length % step
    so_far = plgpu.layout_cast(jnp.zeros(_ROWS, dtype), layout.reduce(1))
    if length >= turn:
        body = lambda i, x: advance([i * turn + j for j in range(0, turn, step)], x)  # noqa: E731
        so_far = lax.fori_loop(0, length // turn, body, so_far)
    so_far = advance(range(length // turn * turn, length - rest, step), so_far)
    if rest:  # It is read as a whole step that ends at the edge.
        totals = scanned(jnp.where(column >= step - rest, read(length - step), 0), so_far)
        _store_tail(
            target.at[rows, pl.ds(length - rest, rest)], totals.astype(target.dtype), layout
        )


def _scan(tile: Array, layout: Any) -> Array:
    """Scans each thread's own elements, and then the threads' totals by shuffles."""
    is_integer = tile.dtype == jnp.int32

    def scan_rows(_: Any, tile: Any) -> Any:
        add = arith.addi if is_integer else arith.addf
        n = functools.partial(mgpu.c, ty=ir.IntegerType.get_signless(32))
        lane, (own,) = arith.remui(_utils.thread_idx(), n(_LANES)), tile.registers.flat

        def plus_earlier(x: Any, of: Any, distance: int) -> Any:
            nvvm = _utils.nvvm
            earlier = nvvm.shfl_sync(n(-1), of, n(distance), n(0), nvvm.ShflKind.up)
            present = arith.cmpi(arith.CmpIPredicate.uge, lane, n(distance))
            return arith.select(present, add(earlier, x), x)

        sums = [vector.extract(own, [], [0])]
        for i in range(1, own.type.shape[0]):
            sums.append(add(sums[-1], vector.extract(own, [], [i])))
        total = sums[-1]
        for distance in (1, 2, 4, 8, 16):
            total = plus_earlier(total, total, distance)
        offset, registers = (
            plus_earlier(mgpu.c(0, tile.mlir_dtype), total, 1),
            tile.registers.copy(),
        )
        registers.flat[0] = vector.from_elements(own.type, [add(offset, x) for x in sums])
        return mgpu.FragmentedArray(
            _registers=registers, _layout=tile.layout, _is_signed=tile.is_signed
        )

    result = plgpu.ShapeDtypeStruct(tile.shape, tile.dtype, layout)
    return plgpu.inline_mgpu(arg_types=(layout,), return_type=result)(scan_rows)(tile)


def _store_tail(ref: Any, tile: Array, layout: Any) -> None:
    """Writes the last columns alone, for which Mosaic has no masked store."""
    skipped = tile.shape[1] - ref.shape[1]

    def store_last_columns(_: Any, tail: Any, tile: Any) -> None:
        def store_element(element: Any, index: Any) -> None:
            first = mgpu.c(skipped, index[1].type)
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.uge, index[1], first)):
                memref.store(element, tail, [index[0], arith.subi(index[1], first)])

        tile.foreach(store_element)

    plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))(store_last_columns)(ref, tile)
