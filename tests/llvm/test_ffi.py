"""The structs that kernels read, against the C header of the installed jaxlib."""

import re

import pytest

from jaxops.core import cpu
from jaxops.llvm.codegen import ffi

HEADER = re.sub(r"//.*|/\*(?s:.*?)\*/", "", cpu.ffi_header().read_text())
HEADER = HEADER.replace("InternalExtension", "Extension_Base")  # Its name from version 0.5 on.
SCALARS = {"size_t": "i64", "int64_t": "i64", "int": "i32", "uint32_t": "i32"}


def kind_of(declaration):
    if "*" in declaration:
        return "ptr"
    if re.search(rf"enum \w* ?{{[^}}]*}} {declaration};|enum {declaration} {{", HEADER):
        return "i32"
    alias = re.search(rf"typedef (\w+) {declaration};", HEADER)
    return SCALARS.get(alias[1] if alias else declaration) or declaration.removeprefix("XLA_FFI_")


def fields_of(struct):
    body = re.search(rf"struct XLA_FFI_{struct} {{([^}}]*)}}", HEADER)[1]
    body = re.sub(r"_XLA_FFI_API_STRUCT_FIELD\(XLA_FFI_(\w+)\)", r"void* \1", body)
    return [(name, kind_of(kind.strip())) for kind, name in re.findall(r"([^;]*?)(\w+);", body)]


@pytest.mark.parametrize("struct", ffi.FIELDS)
def test_structs(struct):
    ours = list(ffi.FIELDS[struct].items())
    theirs = fields_of(struct)[: len(ours)]
    assert [kind for _, kind in ours] == [kind for _, kind in theirs]
    used = ("Error_Create", "Error_Destroy", "ThreadPool_Schedule", "ThreadPool_NumThreads")
    for (name, _), (declared, _) in zip(ours, theirs, strict=True):
        # Releases have renamed functions that no kernel calls.
        assert name == declared or (struct == "Api" and name not in used)


def test_constants():
    def value(name):
        return int(re.search(rf"XLA_FFI_{name}\b[ =]+(\d+)", HEADER)[1])

    assert value("Extension_(?:Base_)?Metadata") == ffi.METADATA_EXTENSION
    assert value("Error_Code_INTERNAL") == ffi.INTERNAL_ERROR
    assert value("API_MAJOR") == cpu.FFI_MAJOR


def test_another_major_version_is_refused(monkeypatch):
    monkeypatch.setattr(cpu, "FFI_MAJOR", 7)
    assert "need version 7 of XLA's interface" in cpu._host.__wrapped__()
