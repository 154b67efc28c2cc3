"""Reads, copies and writes by indices that lie in registers, which Pallas does not offer.

The interpreter knows each inner function here by its name, and does not run it.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import arith, memref, vector

from pallas_kernels.attention import registers
from pallas_kernels.attention.engine import Ref, swizzled
from pallas_kernels.attention.registers import COLUMNS, ROWS, TILE

_utils: Any = mgpu.utils
_llvm, _nvvm = _utils.llvm, _utils.nvvm
# jax 0.11 cannot be told that an inline function only reads.
_INPUT = plgpu.RefType(write=False) if hasattr(plgpu.RefType, "write") else plgpu.RefType()
_CHUNK_BYTES = 16
# In a vector along a tile's rows, this many neighbouring lanes hold the same element.
_LANES_PER_ROW = 4


def gather(ref: Ref, index: Array, along: int = ROWS) -> Array:
    """Returns `ref[index]` for indices in bounds: a tile, or a vector `along` an axis of one."""
    layout = TILE if index.ndim == 2 else TILE.reduce(1 - along)

    def gather_elements(_: Any, source: Any, indices: Any) -> Any:
        def load(i: Any, _: Any) -> Any:
            return memref.load(source, [arith.index_cast(ir.IndexType.get(), i)])

        return indices.foreach(load, create_array=True, is_signed=_utils.is_signed(ref.dtype))

    result = plgpu.ShapeDtypeStruct(index.shape, ref.dtype, layout)
    inline = plgpu.inline_mgpu(arg_types=(_INPUT, layout), return_type=result)
    return inline(gather_elements)(ref, index)


def start_copy(source: Ref, rows: Array, buffer: Ref) -> None:
    """Starts to copy `source[rows]` into swizzled `[strips, rows, width]`. Row -1 gives zeros.

    It is one group of `cp.async`, in which a row's lanes take turns at its chunks.
    """
    strips, count, width = buffer.shape
    strip_bytes = width * jnp.dtype(buffer.dtype).itemsize
    row_bytes = strips * strip_bytes

    def copy_rows(_: Any, source: Any, numbers: Any, buffer: Any) -> None:
        i8, i32, i64 = map(ir.IntegerType.get_signless, (8, 32, 64))
        n = functools.partial(mgpu.c, ty=i32)
        pool, tile = _global_pointer(source), _utils.memref_ptr(buffer)
        own = arith.muli(arith.remui(_utils.thread_idx(), n(_LANES_PER_ROW)), n(_CHUNK_BYTES))

        def copy_row(number: Any, index: Any) -> None:
            present = arith.cmpi(arith.CmpIPredicate.sge, number, n(0))
            size = arith.select(present, n(_CHUNK_BYTES), n(0))
            first = arith.muli(arith.extui(i64, arith.maxsi(number, n(0))), mgpu.c(row_bytes, i64))
            row = _utils.getelementptr(pool, [first], i8)
            row_in_strip = arith.muli(arith.index_castui(i32, index[0]), n(strip_bytes))
            for turn in range(0, row_bytes, _LANES_PER_ROW * _CHUNK_BYTES):
                byte = arith.addi(own, n(turn))
                at = arith.addi(row_in_strip, arith.remui(byte, n(strip_bytes)))
                # The swizzle: the number of the line of 128 bytes flips that of the chunk.
                at = arith.xori(
                    at, arith.andi(arith.shrui(at, n(3)), n(strip_bytes - _CHUNK_BYTES))
                )
                strip = arith.muli(arith.divui(byte, n(strip_bytes)), n(count * strip_bytes))
                with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, byte, n(row_bytes))):
                    _nvvm.cp_async_shared_global(
                        _utils.getelementptr(tile, [arith.addi(strip, at)], i8),
                        _utils.getelementptr(row, [byte], i8),
                        _CHUNK_BYTES,
                        _nvvm.LoadCacheModifierKind.CG,
                        cp_size=size,
                    )

        _utils.warpgroup_barrier()  # Another warp may still be reading the buffer.
        numbers.foreach(copy_row)
        _nvvm.cp_async_commit_group()

    tiled = plgpu.RefType(swizzled(width, buffer.dtype, tiled=True))
    plgpu.inline_mgpu(arg_types=(_INPUT, TILE.reduce(COLUMNS), tiled))(copy_rows)(
        source, rows, buffer
    )


def await_copies(but: int) -> None:
    """Waits for every warp's part of all copies, `but` so many of the latest."""

    def await_rows(_: Any, keep: int = but) -> None:
        _nvvm.cp_async_wait_group(keep)
        _utils.warpgroup_barrier()

    plgpu.inline_mgpu()(await_rows)()


def scatter(ref: Ref, rows: Array, value: Array) -> None:
    """Writes a tile or a vector to `ref[rows]` in global memory. Row -1 is skipped."""
    width = 1 if value.ndim == 1 else value.shape[COLUMNS]
    itemsize = jnp.dtype(ref.dtype).itemsize

    def store_rows(_: Any, target: Any, numbers: Any, tile: Any) -> None:
        i64, pointer = ir.IntegerType.get_signless(64), _global_pointer(target)
        places = zip(
            tile.layout.thread_idxs(tile.shape), np.ndindex(tile.registers.shape), strict=True
        )
        for index, register in places:
            number, data = numbers.registers[register], tile.registers[register]
            number = arith.extsi(i64, vector.extract(number, [], [0]))
            at = arith.muli(number, mgpu.c(width, i64))
            at = arith.addi(at, arith.index_castui(i64, index[1])) if len(index) == 2 else at
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, number, mgpu.c(0, i64))):
                address = _utils.getelementptr(pointer, [at], tile.mlir_dtype)
                _llvm.store(data, address, alignment=itemsize * data.type.shape[0])

    layout = TILE.reduce(COLUMNS) if value.ndim == 1 else TILE
    rows = rows if value.ndim == 1 else registers.spread(rows, value.shape)
    write = plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout, layout))(store_rows)
    write(ref, rows, value.astype(ref.dtype))


def _global_pointer(ref: Any) -> Any:
    return _llvm.addrspacecast(_llvm.PointerType.get(address_space=1), _utils.memref_ptr(ref))
