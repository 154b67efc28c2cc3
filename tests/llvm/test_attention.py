"""What only the kernels can get wrong. tests/ops/attention runs on them too."""

import concurrent.futures
import dataclasses
import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import cpu
from jaxops.llvm.codegen import compiler
from tests.backends import on
from tests.llvm.kernels import PLANS
from tests.ops.attention import flex, oracle, test_paged
from tests.ops.attention.cases import check_case, make_case, named_cases
from tests.ops.attention.paging import PER_VECTOR, Case
from tests.support import assert_close

attend = functools.partial(jaxops.dot_product_attention, implementation="llvm")
WILD = np.int32([-1, 2**31 - 1, -(2**31), 0, 1, 5, 17, 40, 64])


def with_gradients(function, *arrays):
    out, pull = jax.vjp(function, *arrays)
    return out, pull(jax.tree.map(jnp.cos, out))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "dtype"), [*((plan, np.float32) for plan in PLANS), ("avx512", jnp.bfloat16)]
)
def test_plans(plan, dtype, rng):
    options = {"is_causal": True, "query_offset": np.array([110, 3]), "bias": (2, 4, 91, 201)}
    with cpu.override_cpu(**PLANS[plan]):
        check_case(make_case((2,), 91, 201, 4, 2, 37, dtype, value_size=21, **options), "llvm")
        packed = Case((301, 70, 9), (67, 1, 2), page=7, sizes=(37, 21), dtype=dtype.__name__)
        test_paged.check(dataclasses.replace(packed, missing=((0, 3, -1),)), "llvm", rng)


def test_as_users_run_them_with_no_checks(rng):
    with cpu.override_cpu(checked=False):
        check_case(
            make_case((2,), 41, 101, 4, 2, 24, np.float32, is_causal=True, query_offset=60), "llvm"
        )
        test_paged.check(Case((301, 70, 9), (67, 1, 2), page=7, sizes=(37, 21)), "llvm", rng)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["window_heads_first", "scattered_ranges", "bias_mask_cap"])
def test_pairs_of_bfloat16(name):
    with cpu.override_cpu(bfloat16_dot=True):
        check_case(named_cases(71, 203, 40, jnp.bfloat16)[name](), "llvm")


def test_float16():
    check_case(named_cases(71, 203, 24, np.float16)["left_padded_offset"](), "llvm")


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 7, 80, 576])
def test_head_sizes(size):
    check_case(make_case((), 35, 101, 3, 1, size, np.float32), "llvm")
    q, k, v = make_case((), 1, 101, 5, 1, size, np.float32).arrays.values()
    assert_close(attend(q, k, v), oracle.attention(q, k, v, xp=np))


@pytest.mark.slow
@pytest.mark.parametrize("plan", ["avx2", "avx512"])
def test_every_length_up_to_a_strip_and_a_vector(plan, rng):
    """Packed sequences have every number of queries, and a batch every number of keys."""
    lengths = np.arange(1, 114)
    with cpu.override_cpu(**PLANS[plan]):
        test_paged.check(Case(lengths, lengths[::-1], heads=(1, 1), sizes=(5, 3)), "llvm", rng)
        options = {"key_value_seq_lengths": lengths, "query_seq_lengths": lengths[::-1]}
        check_case(make_case((113,), 113, 113, 1, 1, 3, np.float32, **options), "llvm")


@pytest.mark.parametrize("queries", [1, 5])
def test_a_row_of_three_million(queries, rng):
    q, k = (rng.normal(size=(n, 1, 2)).astype("f") for n in (queries, 3_000_000))
    assert_close(attend(q, k, k + 3), oracle.attention(q, k, k + 3, xp=np))


@pytest.mark.parametrize("queries", [2, 37])
def test_wild_traced_ranges(queries, rng):
    arrays = make_case((6,), queries, 50, 2, 1, 4, np.float32).arrays.values()

    @functools.partial(jax.jit, static_argnums=0)
    def call(implementation, **limits):
        options = {"local_window_size": (30, 9), "implementation": implementation, **limits}
        function = functools.partial(jaxops.dot_product_attention, **options)
        return function(*arrays), with_gradients(function, *arrays)

    for _ in range(30):
        limits = {n: rng.choice(WILD, 6) for n in ("query_offset", "key_value_seq_lengths")}
        limits |= {name: rng.choice(WILD, (6, queries)) for name in ("key_start", "key_end")}
        actual, expected = (jax.tree.leaves(call(x, **limits)) for x in ("llvm", "reference"))
        assert_close(*(np.concatenate([x.ravel() for x in xs]) for xs in (actual, expected)))


@pytest.mark.parametrize("shape", [(4, 1), (4, 19), (64,)], ids=["decode", "prefill", "packed"])
def test_wild_traced_pages(shape, rng):
    query = rng.normal(size=(*shape, 4, 8)).astype("f")
    pools = rng.integers(-9, 9, (2, 18, 5, 2, 8)).astype(np.int8)
    scales = dict.fromkeys(("key_scale", "value_scale"), rng.random((18, 5, 2), "f") / 9)
    call = jax.jit(jaxops.paged_attention, static_argnames="implementation")
    for _ in range(50):
        tables = rng.choice(WILD, (4, 9)), rng.choice(WILD, 4)
        starts = np.sort(rng.choice(WILD, 5)) if rng.random() < 0.7 else rng.choice(WILD, 5)
        options = scales | {"query_starts": starts if len(shape) == 1 else None}
        results = (
            call(query, *pools, *tables, **options, implementation=x) for x in ("llvm", "reference")
        )
        assert_close(*results)


@pytest.mark.parametrize("name", ["squashed", "documents", "by head"])
def test_functions_in_decoding(name, rng):
    case, arrays = flex.CASES[name], flex.draw(rng, 3, 600)
    case = dataclasses.replace(case, options=case.options | {"query_offset": [530, 77]})
    with jax.enable_x64(True):
        expected = case.expected(*(x.astype(np.float64) for x in arrays))
    assert_close(case.ours(*arrays, implementation="llvm"), expected)


def test_a_function_that_indexes_out_of_range_is_clamped(rng):
    def wild(table, score, b, h, q, k):
        return score + table[h * 2**30, (q - k) * 2**27] * table[1, 2]

    arrays = flex.draw(rng, 40, 50)
    ours = (functools.partial(flex.Case(wild).ours, implementation=x) for x in ("llvm", "xla"))
    assert_close(*(jax.jit(f)(*arrays) for f in ours))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bias_mask_cap", "decode"])
def test_the_cut_for_many_cores(name, monkeypatch, rng):
    monkeypatch.setattr(cpu, "cores", lambda: 64)
    jax.clear_caches()
    check_case(named_cases(300, 1500, 8, np.float32)[name](), "llvm")
    test_paged.check(Case((3000, 70), (200, 1), stored="int8", scale_shape=PER_VECTOR), "llvm", rng)
    jax.clear_caches()


def test_eight_threads_get_the_same_bits():
    arrays = make_case((2,), 700, 700, 4, 1, 16, np.float32, key_batch=(1,), bias=(700,)).arrays
    call = jax.jit(functools.partial(with_gradients, functools.partial(attend, is_causal=True)))

    def bits(_):
        return b"".join(np.asarray(x).tobytes() for x in jax.tree.leaves(call(*arrays.values())))

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        assert len({bits(0), *threads.map(bits, range(24))}) == 1


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="a process cannot be pinned here")
def test_one_core_runs_the_tasks_of_many():
    code = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import jax, jaxops
jaxops.core.cpu.cores = lambda: 8
x = jax.numpy.ones((2048, 1, 8))
with jaxops.use_implementation("llvm"):
    print(jax.grad(lambda v: jaxops.dot_product_attention(x, x, v).sum())(x).mean())
"""
    assert float(subprocess.check_output([sys.executable, "-c", code])) == pytest.approx(1)


def test_a_new_length_or_batch_size_compiles_no_new_kernel():
    def lower(batch, t, s):
        q, k = (jax.ShapeDtypeStruct((batch, n, 2, 11), "f") for n in (t, s))
        causal = functools.partial(attend, is_causal=True, query_offset=s - t)
        jax.jit(lambda q, k: (causal(q[:, :1], k, k), with_gradients(causal, q, k, k))).lower(q, k)
        return set(compiler._engines)

    assert lower(2, 20, 30) == lower(1, 5000, 5000) == lower(7, 129, 1000)


@on("llvm")
@pytest.mark.parametrize(
    ("size", "dtype", "score_mod", "reason"),
    [
        (4, "float64", None, "query is float64"),
        (5000, "float32", None, "head size"),
        (4, "float32", lambda s, *_: jax.lax.erf(s), "score_mod uses erf"),
        (4, "float32", lambda s, *_: (s * jnp.ones(2)).sum(), "more than a scalar"),
    ],
)
def test_what_a_kernel_cannot_take_goes_to_xla(size, dtype, score_mod, reason):
    with jax.enable_x64(dtype == "float64"):
        x = jax.ShapeDtypeStruct((3, 1, size), dtype)
        (choice,) = jaxops.explain(lambda x: jaxops.flex_attention(x, x, x, score_mod=score_mod), x)
    assert choice.implementation == "xla"
    assert reason in choice.passed_over["llvm"]


def test_a_large_trained_array_takes_the_backward_pass_to_xla(rng):
    *arrays, table = flex.draw(rng, 40, 50)
    arrays, case = (*arrays, np.tile(table, 300)), flex.CASES["relative"]
    choices = jaxops.explain(functools.partial(flex.with_gradients, case.ours), *arrays)
    assert [choice.implementation for choice in choices] == ["llvm", "xla"]
    flex.check(case, arrays)


def test_without_llvmlite_calls_take_xla():
    code = """
import sys
sys.modules["llvmlite"] = None
import jax, jaxops
x = jax.numpy.ones((4, 2, 8))
(choice,) = jaxops.explain(jaxops.dot_product_attention, x, x, x)
out = jaxops.dot_product_attention(x, x, x)
print(choice.implementation, choice.passed_over["llvm"], out.sum())
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed == "xla llvmlite is not installed 64.0\n"


def test_pairs_of_bfloat16_are_left_to_xla_where_it_has_tiles_for_them():
    x = jax.ShapeDtypeStruct((512, 1, 64), jnp.bfloat16)
    with cpu.override_cpu(features="+amx-bf16"):
        (choice,) = jaxops.explain(jaxops.dot_product_attention, x, x, x)
    assert "AMX" in choice.passed_over["llvm"]
