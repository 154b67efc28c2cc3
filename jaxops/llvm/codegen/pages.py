"""Huge pages for large results."""

from jaxops.llvm.codegen import ir
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import when
from jaxops.llvm.codegen.values import Value, index

_HUGE_PAGE = 2**21
_MADV_HUGEPAGE = 14
# glibc often maps an allocation of this size afresh, and always does from 32 MiB on.
_FRESH_BYTES = 2**22


def advise_huge_pages(result: Buffer) -> None:
    """Asks Linux to map a large, dense result in huge pages. Call it before the first write.

    Faults on small pages otherwise take longer than a pass over the result. A refusal is harmless.
    """
    if "linux" not in ir.current().cpu.triple:
        return
    size = index(result.shape[0]) * result.strides[0] * result.dtype.itemsize
    with when(size >= _FRESH_BYTES):
        skipped = -Value(ir.emit(f"ptrtoint ptr {result.address} to i64"), "int64") & _HUGE_PAGE - 1
        first, length = ir.offset(result.address, "i8", skipped.name), size - skipped & -_HUGE_PAGE
        ir.call(
            "madvise", "i32", ("ptr", first), ("i64", length.name), ("i32", str(_MADV_HUGEPAGE))
        )
