"""The kernels over slices, against NumPy in float64: every plan, layout and way to cut the work."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxops
from jaxops.core import cpu
from jaxops.llvm.codegen import compiler
from tests.llvm.kernels import BARE, PLANS
from tests.ops.losses import OPTIONS, check, check_cross_entropy, draw, linear_by_definition
from tests.ops.reductions.oracle import winners
from tests.support import as_float64, assert_close, assert_each_close, check_transformation

LLVM = {"implementation": "llvm"}
ON = {
    "4 lanes": BARE,
    "8 lanes": PLANS["avx2"],
    "16 lanes": PLANS["avx512"],
    "unchecked": {"checked": False},
}
# The plan, x's shape, the axes, the shape of a mask, and that of a norm layer's parameters.
CASES = [
    ("unchecked", (131, 45), (1,), None, (1, 45)),
    ("4 lanes", (70, 3), (1,), (70, 3), (70, 1)),
    ("16 lanes", (3, 19, 5, 83), (3,), (3, 1, 1, 83), (1, 1, 5, 83)),
    ("16 lanes", (2, 9, 2077), (1,), None, (1, 9, 1)),
    ("8 lanes", (13, 3, 6, 5), (0, 2), (13, 3, 6, 1), (1, 3, 1, 5)),
    ("4 lanes", (5, 7, 23), (0, 2), None, (1, 7, 1)),
]
some_cases = pytest.mark.parametrize(
    ("plan", "shape", "axes", "mask", "parameter"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (i % 3 > 0)) for i, case in enumerate(CASES)],
)


def with_gradients(function, where, padding, x, *others):
    """What is masked holds `padding`, in x and in the cotangents."""
    outputs, pull = jax.vjp(function, jnp.where(where, x, padding), *others)
    weights = [jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in outputs]
    return outputs, pull([jnp.where(where, w, padding) if w.ndim == x.ndim else w for w in weights])


@some_cases
def test_norm_layers_and_softmax(rng, plan, shape, axes, mask, parameter):
    x, (scale, bias) = (
        3 + rng.standard_normal(shape, "f"),
        rng.standard_normal((2, *parameter), "f"),
    )
    where = None if mask is None else rng.random(mask) < 0.7
    full = np.broadcast_to(True if where is None else where, shape)
    options = {"axis": axes, "where": where, **LLVM}

    def ours(x, scale, bias):
        return [
            *jaxops.layer_norm(x, scale, bias, epsilon=0.1, return_stats=True, **options),
            jaxops.rms_norm(x, scale, epsilon=0.1, **options),
            *(f(x, **options) for f in (jaxops.softmax, jaxops.log_softmax, jaxops.logsumexp)),
        ]

    def oracle(x, scale, bias):
        def mean(z):
            return (z * full).sum(axes, keepdims=True) / full.sum(axes, keepdims=True).clip(1)

        variance, total = mean((x - mean(x)) ** 2), (jnp.exp(x) * full).sum(axes, keepdims=True)
        lse = jnp.log(jnp.where(total > 0, total, 1))
        return [
            ((x - mean(x)) / (variance + 0.1) ** 0.5 * scale + bias) * full,
            *(y.squeeze(axes) for y in (mean(x), variance)),
            x / (mean(x * x) + 0.1) ** 0.5 * scale * full,
            jnp.exp(x - lse) * full,
            jnp.where(full, x - lse, -np.inf),
            jnp.where(total > 0, lse, -np.inf).squeeze(axes),
        ]

    with cpu.override_cpu(**ON[plan]):
        actual = jax.jit(functools.partial(with_gradients, ours, full, np.nan))(x, scale, bias)
    with jax.enable_x64(True):
        wide = map(as_float64, (x, scale, bias))
        assert_close(actual, jax.jit(functools.partial(with_gradients, oracle, full, 0))(*wide))


def check_reductions(x, axes, where):
    options, mask = {"axis": axes, "where": where, **LLVM}, True if where is None else where
    names = ("max_with_index", "min", "count_nonzero", "mean", "var", "vector_norm", "logsumexp")
    function = jax.jit(lambda x: [getattr(jaxops, name)(x, **options) for name in names])
    best, least, count, *smooth = function(np.where(mask, x, np.nan).astype(x.dtype))
    z, over = as_float64(x), {"axis": axes, "where": mask}
    assert_array_equal(list(map(as_float64, best)), winners(z, axes, True, mask))
    assert_array_equal(as_float64(least), z.min(initial=np.inf, **over))
    assert_array_equal(count, np.sum(z != 0, **over))
    with np.errstate(all="ignore"):
        n = np.broadcast_to(mask, z.shape).sum(axes, keepdims=True)
        mean = z.sum(keepdims=True, **over) / n
        variance = np.sum((z - mean) ** 2, **over) / n.squeeze(axes)
        sums = np.sum(z * z, **over) ** 0.5, np.log(np.exp(z).sum(**over))
    assert_close(smooth, [mean.squeeze(axes), variance, *sums])


@some_cases
def test_reductions(rng, plan, shape, axes, mask, parameter):
    x = rng.integers(-9, 20, shape).astype("bfloat16" if plan == "16 lanes" else "f")
    with cpu.override_cpu(**ON[plan]):
        check_reductions(x, axes, None if mask is None else rng.random(mask) < 0.6)


@pytest.mark.parametrize(
    ("shape", "axes", "masked"),
    [
        ((2, 300007), (1,), True),
        pytest.param((3001, 37), (0,), False, marks=pytest.mark.slow),
        pytest.param((3, 2, 70001), (0, 2), False, marks=pytest.mark.slow),
    ],
)
def test_slices_that_are_cut_into_parts(rng, shape, axes, masked, monkeypatch):
    monkeypatch.setattr(cpu, "cores", lambda: 64)
    x = (rng.integers(-9, 9, shape) + np.arange(shape[-1]) * 9 // shape[-1]).astype("f")
    check_reductions(x, axes, (np.arange(shape[-1]) > 200000) if masked else None)


@pytest.mark.parametrize("axis", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_nan_shows_at_every_position_of_every_length(axis):
    names = ("argmax", "max", "logsumexp", "softmax", "rms_norm")
    for n in (1, 9, 41):
        x = np.where(np.eye(n, 41).T if axis else np.eye(n, 41), np.nan, -np.inf if n > 9 else 1)
        ops = jax.jit(lambda x: [getattr(jaxops, name)(x, axis=axis, **LLVM) for name in names])
        at, *others = ops(x.astype("f"))
        assert_array_equal(at, np.pad(np.arange(n), (0, 41 - n)))
        assert all(np.isnan(y[:n] if axis else y[..., :n]).all() for y in others)


def test_ten_million_terms_lose_no_digits():
    x, n = np.full(10**7, 0.3, "f"), 10**7
    x[0] = 900
    z = as_float64(x)
    actual = [f(x, **LLVM) for f in (jaxops.sum, jaxops.std, jaxops.vector_norm)]
    assert_allclose(actual, [z.sum(), z.std(), np.sum(z * z) ** 0.5], 2e-7)
    x[0] = 1
    first = 1 / (1 + (n - 1) * np.exp(z[1] - 1))
    assert_allclose(jaxops.softmax(x, **LLVM)[0], first, 1e-6)


def test_the_gradient_of_a_bias_over_many_rows():
    total = lambda bias: (jaxops.layer_norm(jnp.ones((10**6, 2)), None, bias) * 0.3).sum()  # noqa: E731
    assert_each_close(jax.jit(jax.grad(total))(jnp.ones(2)), np.full(2, 3e5))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
def test_integers_keep_their_extremes_and_wrap_in_sums(rng, dtype):
    info = np.iinfo(dtype)
    x = rng.integers(info.min, info.max, (3, 77), dtype, endpoint=True)
    x[0, 40], x[1] = info.min, 0
    magnitudes = abs(x.astype(int))
    values, at = jaxops.reduce_tensor(x, "amax", axis=1, indices="flattened_indices", **LLVM)
    assert_array_equal([values, at], [magnitudes.max(1).clip(0, info.max), magnitudes.argmax(1)])
    assert_array_equal(jaxops.sum(x, axis=1, dtype=dtype, **LLVM), x.sum(1, dtype))
    assert_array_equal(jaxops.all(x, axis=0, **LLVM), x.all(0))


@pytest.mark.parametrize("plan", ["4 lanes", "16 lanes", "unchecked"])
def test_cross_entropy(rng, plan):
    with cpu.override_cpu(**ON[plan]):
        check_cross_entropy(*draw(rng, (2, 70, 77), 77, "float16"), "llvm", **OPTIONS)


@pytest.mark.parametrize(
    ("plan", "tokens", "inputs", "classes", "dtype"),
    [
        ("unchecked", 401, 7, 3300, "float32"),
        ("16 lanes", 300, 90, 200, "bfloat16"),
        pytest.param("4 lanes", 35, 701, 193, "float16", marks=pytest.mark.slow),
    ],
)
def test_linear_cross_entropy(rng, plan, tokens, inputs, classes, dtype):
    x, labels = draw(rng, (tokens, inputs), classes, dtype)
    weight, bias = (rng.normal(size=s).astype(x.dtype) / 4 for s in [(classes, inputs), classes])
    with cpu.override_cpu(**ON[plan]):
        check(
            lambda x, w, b: jaxops.linear_cross_entropy(x, w, labels, b, **OPTIONS, **LLVM),
            lambda x, w, b: linear_by_definition(x, w, labels, b, **OPTIONS),
            x,
            weight,
            bias,
        )


def test_the_chunks_add_to_a_gradient_in_one_order(rng):
    (x, labels), weight = draw(rng, (400, 40), 4000), rng.standard_normal((4000, 40), "f")
    gradient = jax.jit(jax.grad(lambda x: jaxops.linear_cross_entropy(x, weight, labels).sum()))
    assert len({np.asarray(gradient(x)).tobytes() for _ in range(10)}) == 1


def test_wild_labels():
    labels = np.int32([-1, 2**31 - 1, -(2**31), 9, 8])
    losses = lambda z, labels: jaxops.cross_entropy(z, labels, **LLVM)  # noqa: E731
    values, pull = jax.vjp(lambda z: jax.jit(losses)(z, labels), jnp.zeros((5, 9)))
    assert_close(values, np.array([np.nan] * 4 + [np.log(9)]))
    assert not pull(jnp.ones(5))[0][:4].any()


@pytest.mark.parametrize("name", ["vmap_grad", pytest.param("vmap_last", marks=pytest.mark.slow)])
def test_vmap_makes_one_call(rng, name):
    def ours(x, scale):
        return jaxops.logsumexp(jaxops.softmax(jaxops.rms_norm(x, scale)) * x, axis=0)

    def oracle(x, scale):
        y = x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5 * scale
        return jax.nn.logsumexp(jax.nn.softmax(y) * x, axis=0)

    x, scale = rng.standard_normal((5, 24), "f"), rng.standard_normal(24, "f")
    with jaxops.use_implementation("llvm"):
        check_transformation(name, ours, oracle, x, scale)
        text = jax.jit(jax.vmap(ours, (0, None))).lower(x[None].repeat(3, 0), scale).as_text()
    assert "jaxops_rms_norm" in text
    assert "while" not in text


def kernels_in(monkeypatch, function, *shapes):
    found = set()
    monkeypatch.setattr(compiler, "register", lambda name, text, _: found.add((name, text)) or name)
    for shape in shapes:
        jax.jit(function).lower(jax.ShapeDtypeStruct(shape, jnp.float32))
    return sorted(name for name, _ in found)


def test_batch_sizes_and_lengths_cost_no_new_kernel(monkeypatch):
    def program(x):
        return jaxops.layer_norm(x, jnp.ones(x.shape[-1])), jaxops.argmax(x, axis=-1)

    shapes = (1, 8192), (300, 64), (7, 11, 512), (2, 2**20)
    assert kernels_in(monkeypatch, program, *shapes) == ["layer_norm", "max"]


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda x: jaxops.var(x, axis=0), ["variance"]),
        (lambda x: jaxops.var(x[:, None] - x, axis=0), []),
        (lambda x: jaxops.argmax(jnp.tanh(x), axis=0), []),
        (lambda x: jaxops.argmax(jnp.tanh(x), axis=0, **LLVM), ["max"]),
        (lambda x: jaxops.argmax(x @ x.T, axis=0), ["max"]),
        (lambda x: jaxops.max(x @ x.T, axis=0), []),
        (lambda x: jaxops.softmax(jnp.tanh(x)), ["softmax"]),
        (lambda x: jaxops.sum(x, axis=0), []),
    ],
)
def test_a_kernel_stores_nothing_that_a_formula_fuses(function, kernels, monkeypatch):
    assert kernels_in(monkeypatch, function, (512, 16)) == kernels


def test_the_gradient_of_a_loss_overwrites_its_logits():
    def loss(x, weight, labels):
        return jaxops.cross_entropy(x @ weight.T, labels).mean()

    x, weight = (jax.ShapeDtypeStruct((n, 64), jnp.float32) for n in (1024, 8192))
    program = jax.jit(jax.grad(loss)).lower(x, weight, np.zeros(1024, "i"))
    assert "jaxops_cross_entropy_backward" in program.as_text()
    assert program.compile().memory_analysis().temp_size_in_bytes < 1.1 * 4 * 1024 * 8192
