"""Results and gradients against the float64 oracle, at sizes that cross tile edges."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxops
from jaxops.ops.attention.canonical import _ATTENTION
from jaxops.xla import tuning
from jaxops.xla.attention import plan, runs, widths
from jaxops.xla.attention.problem import Problem
from tests.backends import on_each
from tests.ops.attention.cases import check_case, make_case, named_cases

# Both exceed the CPU's tiles, and neither is a multiple of them.
LARGE = named_cases(1031, 1047, 8, np.float32)
# The backward pass takes these rows whole.
SHORT = named_cases(131, 277, 8, np.float32)
SMALL = named_cases(9, 14, 6, np.float32)
tiled = on_each(_ATTENTION, reference=False)


@pytest.mark.slow
@tiled
@pytest.mark.parametrize("name", LARGE)
def test_long_rows(name, implementation):
    check_case(LARGE[name](), implementation)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHORT)
def test_xla_on_short_rows(name):
    check_case(SHORT[name](), "xla")


@pytest.mark.slow
@tiled
@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize(
    ("queries", "keys", "heads", "size"),
    [(1, 531, 2, 80), (1, 37, 4, 64), (2, 300, 4, 128), (1, 2391, 6, 64)],
)
def test_decoding_in_place(queries, keys, heads, size, heads_first, implementation):
    options = {
        "is_causal": True,
        "query_offset": np.array([[keys - queries], [keys // 3]]),
        "key_start": np.array([[[3], [0]]]),
        "key_batch": (2, 1) if heads_first else (2, 2),
        "key_dtype": jnp.bfloat16 if queries > 1 else np.float32,
        "mask": (2, 1, heads, 1, keys),
        "value_size": 24,
        "heads_first": heads_first,
    }
    case = make_case((2, 2), queries, keys, heads, 2, size, np.float32, **options)
    check_case(case, implementation)


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL)
def test_reference(name):
    check_case(SMALL[name](), "reference")


@pytest.fixture
def accelerator_tiles(monkeypatch):
    monkeypatch.setattr(Problem, "is_tuned", False)
    monkeypatch.setattr(plan, "_wide_logits", lambda problem: 1)
    jax.clear_caches()


@pytest.mark.slow
@pytest.mark.usefixtures("accelerator_tiles")
@pytest.mark.parametrize(
    ("name", "short_rows"),
    [
        ("left_padded_offset", False),
        ("left_padded_offset", True),
        ("bias_mask_cap", False),
        ("window_heads_first", True),
        ("sinks_residual", False),
        ("beams", False),
        ("beams", True),
    ],
)
def test_tiles_for_accelerators(name, short_rows, monkeypatch):
    monkeypatch.setattr(plan, "has_short_rows", lambda problem: short_rows)
    check_case(named_cases(150, 279, 8, np.float32)[name](), "xla")


@pytest.mark.parametrize("short_rows", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "query_offset": 129},
        {"local_window_size": (150, 3), "query_offset": 0},
        {"local_window_size": (150, 3), "query_offset": np.array([-200, 100])},
    ],
    ids=["causal", "window", "traced"],
)
@pytest.mark.slow
@pytest.mark.usefixtures("accelerator_tiles")
def test_loops_of_a_fixed_length_for_accelerators(options, short_rows, monkeypatch):
    monkeypatch.setattr(plan, "has_short_rows", lambda problem: short_rows)
    fixed = runs.fixed_runs
    for module in (runs, widths):
        monkeypatch.setattr(module, "fixed_runs", lambda p, q: fixed(replace(p, on_cpu=False), q))
    check_case(make_case((2,), 650, 779, 2, 1, 8, np.float32, **options), "xla")


@tiled
@pytest.mark.usefixtures("accelerator_tiles")
def test_a_small_float16_cotangent_reaches_the_values():
    x = jnp.zeros((1000, 1, 2), jnp.float16)
    pull = jax.vjp(lambda value: jaxops.dot_product_attention(x, x, value), x)[1]
    np.testing.assert_allclose(pull(x + 2**-13 * 0.7)[0], 2**-13 * 0.7, rtol=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("implementation", "keys"), [("xla", 300), ("xla", 1100), ("reference", 300)]
)
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, np.float64])
def test_types(dtype, implementation, keys):
    with jax.enable_x64(dtype == np.float64):
        check_case(named_cases(140, keys, 24, dtype)["left_padded_offset"](), implementation)


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_with_and_without_hardware_for_it(native, monkeypatch):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda: native)
    jax.clear_caches()
    check_case(make_case((), 1030, 1030, 1, 1, 8, jnp.bfloat16), "xla")


@tiled
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(((), 1025, 1025, 1, 1, 7, {"is_causal": True}), id="1025 tokens, head size 7"),
        pytest.param(((2,), 5, 6, 9, 3, 12, {"value_size": 8}), id="9 heads on 3, value size 8"),
        pytest.param(((4,), 5, 6, 2, 2, 4, {"bias": (1, 2, 5, 6)}), id="bias shared by a batch"),
        pytest.param(((1,), 2, 600, 2, 1, 8, {"key_dtype": jnp.bfloat16}), id="bfloat16 cache"),
        pytest.param(((), 70, 4200, 1, 1, 4, {}), id="too wide to fuse"),
        pytest.param(((7,), 300, 300, 14, 14, 64, {}), id="several blocks of heads"),
        pytest.param(((), 203, 203, 8, 4, 4, {"local_window_size": (70, 3)}), id="narrow window"),
        pytest.param(
            ((2,), 40, 900, 1, 1, 4, {"local_window_size": 5, "query_offset": np.array([9, 700])}),
            id="windows far apart",
        ),
    ],
)
def test_shapes(case, implementation):
    *sizes, options = case
    check_case(make_case(*sizes, np.float32, **options), implementation)


@st.composite
def calls(draw):
    length = st.sampled_from([1, 2, 17, 127, 129, 257, 520])
    t = draw(length)
    s = draw(st.just(t) | length)
    batch = draw(st.sampled_from([(), (2,), (2, 1, 2)]))
    key_heads = draw(st.integers(1, 2))
    heads = key_heads * draw(st.integers(1, 3))
    rng = np.random.default_rng(draw(st.integers(0, 99)))

    def thinned(shape):
        return tuple(n if rng.random() < 0.6 else 1 for n in shape)

    choices = {
        "is_causal": lambda: True,
        "local_window_size": lambda: tuple(map(int, rng.integers(0, 200, 2))),
        "query_offset": lambda: rng.integers(-3, s, batch),
        "query_seq_lengths": lambda: rng.integers(t // 2, t + 1, batch),
        "key_value_seq_lengths": lambda: rng.integers(s // 2, s + 1, batch),
        "key_start": lambda: rng.integers(0, s // 2 + 1, thinned((*batch, t))),
        "key_end": lambda: rng.integers(s // 2, s + 9, thinned((*batch, t))),
        "segment_ids": lambda: np.cumsum(rng.random((*batch, t)) < 0.02, -1) % 2,
        "bias": lambda: thinned((*batch, heads, t, s)),
        "mask": lambda: thinned((*batch, heads, t, s)),
        "logits_soft_cap": lambda: 1.5,
        "sinks": lambda: True,
        "return_residual": lambda: True,
        "heads_first": lambda: True,
        "key_batch": lambda: thinned(batch),
        "scale": lambda: -0.2,
    }
    names = draw(st.lists(st.sampled_from(list(choices)), min_size=2, max_size=6, unique=True))
    options = {name: choices[name]() for name in names}
    if t != s:
        options.pop("segment_ids", None)
        options.setdefault("query_offset", s - t)
    # Without it, a query with one key has a gradient of exactly 0, which sets no scale for errors.
    options["return_residual"] = options.get("return_residual") or min(t, s) < 3
    return make_case(batch, t, s, heads, key_heads, draw(st.integers(1, 9)), np.float32, **options)


@pytest.mark.slow
@tiled
@settings(max_examples=20)
@given(calls())
def test_mixes_of_options(implementation, case):
    check_case(case, implementation)
