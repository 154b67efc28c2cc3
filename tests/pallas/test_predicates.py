"""Whatever the kernels accept must lower for a GPU, and they leave to XLA what it does better."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core import device
from pallas_kernels.attention import paged
from tests.pallas import compiling, resources
from tests.pallas.test_programs_compiled import POSITION, arrays, at_position

pytestmark = pytest.mark.usefixtures("compile_for")
WIDE = 70_000  # More than any axis of a grid but one can hold.


def lowers(gpu, function, *arguments):
    """Lowers a call, and tells whether a kernel took it."""
    with jaxops.use_implementation("pallas"):
        return "mosaic_gpu" in compiling.lower_for(gpu, function, *arguments)


def mapped(sizes, function, first, *rest):
    """Maps a call over new axes of its first argument."""
    for _ in sizes:
        function = jax.vmap(function, (0, *[None] * len(rest)))
    return function, first.update(shape=(*sizes, *first.shape)), *rest


def with_gradient(function):
    return jax.grad(lambda *xs: jax.tree.leaves(function(*xs))[0].astype("f").sum() ** 2)


# A head size matters by its largest divisor among 16, 32 and 64, and by what it leaves of memory.
@pytest.mark.parametrize(
    ("gpu", "size", "stored", "sizes", "accepted"),
    [
        ("H100", 48, jnp.int8, (), True),
        ("L4", 16, jnp.float8_e5m2, (WIDE,), True),
        ("B200", 160, jnp.float8_e4m3fn, (), True),
        ("A100", 240, jnp.bfloat16, (300, 300, 2), True),
        ("A100", 48, jnp.float8_e4m3fn, (), False),
        ("H100", 40, jnp.int8, (), False),
        ("H100", 272, jnp.bfloat16, (), False),
    ],
)
def test_pages(gpu, size, stored, sizes, accepted):
    assert lowers(gpu, *mapped(sizes, *resources.paged(size, stored))) == accepted


@pytest.mark.parametrize(
    ("gpu", "queries", "size", "value_size", "dtype", "sizes"),
    [
        ("H100", 64, 80, 1, "float16", (WIDE,)),
        ("L4", 40, 7, 240, "bfloat16", (2, 3)),
        ("B200", 1, 48, 200, "bfloat16", (WIDE,)),
    ],
)
def test_attention(gpu, queries, size, value_size, dtype, sizes):
    shapes = [(queries, 2, size), (70, 1, size), (70, 1, value_size)]
    attend = jaxops.dot_product_attention
    call = with_gradient(attend) if queries > 1 else attend
    assert lowers(gpu, *mapped(sizes, call, *(jax.ShapeDtypeStruct(x, dtype) for x in shapes)))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("cumulative_sum", "int32"),
        ("softmax", "float16"),
        ("rms_norm", "bfloat16"),
        ("argmax", "float32"),
    ],
)
def test_rows(name, dtype):
    op = functools.partial(getattr(jaxops, name), axis=-1)
    assert lowers("A100", *mapped((2, WIDE), op, *arrays((3, 33), dtype=dtype)))


def reason(function, *arguments):
    with jaxops.interpret_kernels():
        return jaxops.explain(function, *arguments)[-1].passed_over.get("pallas")


@pytest.mark.parametrize("name", ["score_mod", "mask_mod"])
def test_a_table_beyond_32_bits_is_refused(name):
    def attend(x, table):
        mods = {"score_mod": lambda s, b, h, q, k: s + table[q, k]}
        mods["mask_mod"] = lambda b, h, q, k: table[q, k] > 0
        return jaxops.flex_attention(x, x, x, **{name: mods[name]})

    assert "2**31" in reason(attend, *arrays((128, 1, 64)), *arrays((2**16, 2**15)))


@pytest.mark.parametrize("shape", [(4096, 16, 8, 32), (49, 3, 32), (64, 77, 8, 64)])
def test_short_sequences_go_to_xla(shape):
    assert "short" in reason(jaxops.dot_product_attention, *arrays(shape, 3))


def test_the_interpreter_needs_no_count_of_multiprocessors():
    assert "too few rows" in reason(jaxops.cumulative_sum, *arrays((2**20,)))
    assert reason(functools.partial(jaxops.cumulative_sum, axis=1), *arrays((4096, 128))) is None


def test_a_ptxas_that_miscompiles_is_refused(monkeypatch):
    monkeypatch.setattr(device, "_ptxas_release", lambda: "12.8.61")
    monkeypatch.setattr(device, "_check_ptxas", device._check_ptxas.__wrapped__)
    monkeypatch.setattr(device, "_warned_of_version", True)
    with compiling.on_host_of("H100"), pytest.raises(ValueError, match="known to miscompile"):
        jaxops.explain(jaxops.softmax, *arrays((64, 4096)), implementation="pallas")


def test_other_platforms_work_from_a_gpu_host():
    x = jax.device_put(np.ones((64, 4096), np.float32), jax.devices("cpu")[0])
    with compiling.on_host_of("H100"):
        assert jaxops.explain(jaxops.softmax, x)[0].implementation == "pallas"
        exported = jax.export.export(jax.jit(jaxops.softmax), platforms=["tpu"])(*arrays(x.shape))
        with jax.disable_jit():
            y = jaxops.softmax(x)
    assert "mosaic" not in exported.mlir_module()
    np.testing.assert_array_equal(y, 1 / 4096)


def test_a_long_cache_makes_no_longer_program():
    def length(keys):
        operands = [*arrays((1, 1, 8, 16)), *arrays((1, keys, 1, 16), 2), POSITION]
        return compiling.lower_for("H100", at_position, *operands).count("\n")

    assert length(131_072) < length(4096)


@pytest.mark.parametrize("sequences", [9, 3000])
def test_runs_cover_each_packed_row_once(sequences, rng):
    starts = np.cumsum(rng.integers(0, 50, sequences + 1), dtype=np.int32)
    tokens = starts[-1] + 30
    call = paged.Call(*[None] * 3, starts[1:], np.empty(tokens), *[None] * 5)
    runs = jax.jit(lambda x: paged._runs(call._replace(query_starts=x), 3, 64))(starts)
    runs = np.asarray(runs)[::-1]
    rows = np.concatenate([np.arange(first, stop) for _, first, stop in runs])
    np.testing.assert_array_equal(rows, np.arange(3 * tokens))
    owners = np.repeat(runs[:, 0], runs[:, 2] - runs[:, 1])[3 * starts[0] : 3 * starts[-1]]
    np.testing.assert_array_equal(owners, np.repeat(range(sequences), 3 * np.diff(starts)))
