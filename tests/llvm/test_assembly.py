"""The hot loops of attention and of `linear`, compiled for processors that need not be here."""

import functools
import re

import jax
import pytest

import jaxops
from jaxops.core import cpu
from jaxops.llvm.codegen import compiler

X86, AVX512 = "x86_64-unknown-linux-gnu", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+avx2,+fma,+f16c"
# The processor, the type, and the instruction that multiplies.
TARGETS = {
    "avx2": (cpu.describe(X86, "znver3", "+avx2,+fma,+f16c"), "float32", r"vfmadd\d+ps"),
    "avx512": (cpu.describe(X86, "skylake-avx512", AVX512), "float32", r"vfmadd\d+ps"),
    "bf16": (cpu.describe(X86, "znver4", f"{AVX512},+avx512bf16"), "bfloat16", "vdpbf16ps"),
    "neon": (cpu.describe("aarch64-unknown-linux-gnu", "generic", "+neon"), "float32", "fmla"),
}
SPILL = re.compile(r"[xyz]mm\d+.*\(%rsp\)|\(%rsp\).*[xyz]mm\d+|\b(ld|st)[rp]\s+q\d+.*\[sp")


def innermost_loops(assembly):
    return [
        m[2] for m in re.finditer(r"(?m)^(\.LBB\w+):((?:\n\t.*)*?\n\t[jbc]\S*\s.*\1$)", assembly)
    ]


@pytest.mark.parametrize("target", TARGETS)
def test_tiles_stay_in_registers(target, monkeypatch):
    processor, dtype, multiply = TARGETS[target]
    kernels = {}

    def record(name, text, processor):
        kernels[name] = compiler.assembly(text, processor)
        return name

    def program(q, k):
        attend = functools.partial(jaxops.dot_product_attention, implementation="llvm")
        out, pull = jax.vjp(attend, q, k, k)
        return pull(out), attend(q[:1], k, k)

    monkeypatch.setattr(compiler, "register", record)
    with cpu.override_cpu(**processor._asdict()):
        jax.jit(program).lower(*(jax.ShapeDtypeStruct((300, n, 128), dtype) for n in (8, 2)))
    least = {"attention": 2, "attention_backward": 2, "decode": 0 if target == "bf16" else 2}
    for name, assembly in kernels.items():
        loops = innermost_loops(assembly)
        # An exponential has as many products as a small tile, and it rounds or shifts.
        tiles = [x for x in loops if len(re.findall(multiply, x)) >= 8 and "max" not in x]
        assert len(tiles) >= least.pop(name), name
        assert not [x for x in tiles if SPILL.search(x)], name
    assert not least


def test_the_pattern_finds_a_spill():
    assert all(map(SPILL.search, ["vmovups %zmm3, 64(%rsp)", "ldr q0, [sp, #16]"]))


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize(("rows", "size"), [(16, 512), (16, 576), (64, 576)])
def test_linear_s_tiles_stay_in_registers(target, rows, size, monkeypatch):
    (processor, _, multiply), loops = TARGETS[target], []

    def record(name, text, processor):
        found = innermost_loops(compiler.assembly(text, processor))
        loops.append([x for x in found if len(re.findall(multiply, x)) >= 4 and "div" not in x])
        return name

    def program(x, weight):
        values, scale = weight.astype("int8"), weight[:, : size // 32]
        packed = jaxops.QuantizedWeight(values[:, : size // 2], scale, None, 4, size)
        plain = jaxops.QuantizedWeight(values, scale, None, 8, size)
        return [
            jaxops.linear(x, w, inputs_first=i, implementation="llvm")
            for w, i in [(weight, False), (weight, True), (packed, False), (plain, False)]
        ]

    monkeypatch.setattr(compiler, "register", record)
    with cpu.override_cpu(**processor._asdict()):
        jax.jit(program).lower(
            jax.ShapeDtypeStruct((rows, size), "float32"),
            jax.ShapeDtypeStruct((size, size), "bfloat16"),
        )
    assert [bool(own) for own in loops] == [True] * 4
    assert not [x for own in loops for x in own if SPILL.search(x)]
