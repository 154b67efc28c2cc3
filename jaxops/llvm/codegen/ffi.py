"""The structs of XLA's foreign function interface, as far as kernels use them.

They mirror xla/ffi/api/c_api.h, and tests/llvm/test_ffi.py compares them with jaxlib's copy.
"""

import ctypes
from collections.abc import Mapping
from typing import Any

from jaxops.llvm.codegen import ir

METADATA_EXTENSION, INTERNAL_ERROR = 1, 13
_TYPES: Mapping[str, Any] = {"ptr": ctypes.c_void_p, "i64": ctypes.c_int64, "i32": ctypes.c_int32}
_HEAD = "i64 struct_size, ptr extension_start"
# Each struct's fields in order, without the prefix XLA_FFI_. Unused ones at the end are left out.
_DECLARATIONS = {
    "Api_Version": f"{_HEAD}, i32 major_version, i32 minor_version",
    "Metadata": "i64 struct_size, Api_Version api_version, i32 traits",
    "Extension_Base": "i64 struct_size, i32 type, ptr next",
    "Metadata_Extension": "Extension_Base extension_base, ptr metadata",
    "Buffer": f"{_HEAD}, i32 dtype, ptr data, i64 rank, ptr dims",
    "Args": f"{_HEAD}, i64 size, ptr types, ptr args",
    "Rets": f"{_HEAD}, i64 size, ptr types, ptr rets",
    "CallFrame": f"{_HEAD}, ptr api, ptr ctx, i32 stage, Args args, Rets rets",
    "Error_Create_Args": f"{_HEAD}, ptr message, i32 errc",
    "ThreadPool_Schedule_Args": f"{_HEAD}, ptr ctx, ptr task, ptr data",
    "ThreadPool_NumThreads_Args": f"{_HEAD}, ptr ctx, ptr num_threads",
    "Error_Destroy_Args": f"{_HEAD}, ptr error",
    "Api": f"{_HEAD}, Api_Version api_version, ptr internal_api, "
    + ", ".join(
        f"ptr {name}"
        for name in (
            *("Error_Create", "Error_GetDetails", "Error_Destroy", "Handler_Register"),
            *("Stream_Get", "Type_Register", "InvokeContext_Get", "State_Set", "State_Get"),
            *("DeviceMemory_Allocate", "DeviceMemory_Free"),
            *("ThreadPool_Schedule", "ThreadPool_NumThreads"),
        )
    ),
}
# The type of each field, by struct.
FIELDS = {
    struct: dict(field.split()[::-1] for field in declaration.split(", "))
    for struct, declaration in _DECLARATIONS.items()
}


def layout(struct: str) -> Any:
    """Returns the struct as ctypes lays it out."""
    fields = [(name, _TYPES.get(kind) or layout(kind)) for name, kind in FIELDS[struct].items()]
    return type(struct, (ctypes.Structure,), {"_fields_": fields})


def _locate(pointer: str, struct: str, path: str) -> tuple[str, str]:
    offset = 0
    for name in path.split("."):
        offset, struct = offset + getattr(layout(struct), name).offset, FIELDS[struct][name]
    return struct, ir.offset(pointer, "i8", str(offset))


def read(pointer: str, struct: str, path: str) -> str:
    """Loads a field, such as "args.size" of a "CallFrame"."""
    kind, address = _locate(pointer, struct, path)
    return ir.emit(f"load {kind}, ptr {address}")


def write(pointer: str, struct: str, path: str, value: object) -> None:
    kind, address = _locate(pointer, struct, path)
    ir.do(f"store {kind} {value}, ptr {address}")


def invoke(frame: str, function: str, **fields: object) -> str:
    """Calls a function of the interface. Returns its error, or for "Error_Create" the new one."""
    struct = f"{function}_Args"
    size = ctypes.sizeof(layout(struct))
    arguments = ir.allocate(f"[{size // 8} x i64]")
    if "ctx" in FIELDS[struct]:
        fields["ctx"] = read(frame, "CallFrame", "ctx")
    for name, value in {"struct_size": size, "extension_start": "null", **fields}.items():
        write(arguments, struct, name, value)
    callee = read(read(frame, "CallFrame", "api"), "Api", function)
    return ir.emit(f"call ptr {callee}(ptr {arguments})")
