"""`filter_logits` against its definition in float64, and `sample` against its distribution."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from tests.backends import on
from tests.support import assert_close, check_transformation

each = on("llvm", "xla", "reference")
KEY = jax.random.key(0)


def kept_by_definition(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    row = row.astype(np.float64)
    if temperature == 0:
        return np.arange(len(row)) == row.argmax()
    kept = row > -np.inf
    if 0 < top_k < len(row):
        kept &= row >= np.sort(row)[-top_k]
    weights = np.where(kept, np.exp((row - row.max()) / temperature), 0)
    if top_p < 1:
        order = np.argsort(-row)
        kept &= row >= row[order[np.argmax(np.cumsum(weights[order]) >= top_p * weights.sum())]]
    return kept & (weights >= min_p)


def check_rows(logits, options, **keywords):
    actual = np.asarray(
        jax.jit(functools.partial(jaxops.filter_logits, **keywords))(logits, **options)
    )
    for i, row in enumerate(logits):
        own = {name: x[i] for name, x in options.items()}
        # A sum in float32 may cross top_p one token sooner or later.
        fewest, most = (
            kept_by_definition(row, **own | {"top_p": p + slack * (p < 1)})
            for p in [own.get("top_p", 1)]
            for slack in (-2e-6, 2e-6)
        )
        kept = actual[i] > -np.inf
        assert (fewest <= kept).all(), own
        assert (kept <= most).all(), own
        assert_close(actual[i][kept], row[kept].astype(float) / (own.get("temperature") or 1))


def draw_rows(rng, size, dtype="float32", rows=48):
    logits = rng.normal(size=(rows, size)) * rng.choice([0.01, 1, 8], (rows, 1))
    logits[::3] = logits[::3].round()  # Many ties, and zeros of both signs.
    logits[1::5, rng.random(size) < 0.9] = -np.inf
    logits[:, 0] = logits[:, 0].clip(-3)
    options = {
        "temperature": rng.choice([0, 0.3, 1, 1, 2.5], rows),
        "top_k": rng.choice([-1, 0, 0, 1, 5, 64, 65, 66, 300, size, 10**6], rows),
        "top_p": rng.choice([0, 1e-8, 0.3, 0.9, 0.999, 1], rows),
        "min_p": rng.choice([0, 0, 0.05, 1], rows),
    }
    return logits.astype(jnp.dtype(dtype)), options


@each
@pytest.mark.parametrize(
    ("size", "dtype"), [(7, "float32"), (1003, "bfloat16"), (2048, "float16"), (50257, "float32")]
)
def test_every_option_for_each_row(size, dtype, implementation, rng):
    check_rows(*draw_rows(rng, size, dtype), implementation=implementation)


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p"])
@on("llvm", "xla")
def test_one_option_alone(name, rng):
    logits, options = draw_rows(rng, 777)
    check_rows(logits, {name: options[name]})


def test_nothing_is_sorted():
    step = jax.jit(lambda x, k, p: jaxops.sample(KEY, x, top_k=k, top_p=p))
    assert " sort(" not in step.lower(np.ones((4, 49152), "f"), 5, 0.9).compile().as_text()


def test_float64(x64, rng):
    check_rows(*draw_rows(rng, 500, "float64"))


@on("xla")
def test_a_known_top_k_settles_every_row_from_one_shortlist(rng):
    logits, options = draw_rows(rng, 333)
    known = options | {"top_k": rng.choice([1, 5, 64], len(logits))}
    expected = jaxops.filter_logits(logits, **known, implementation="reference")
    np.testing.assert_array_equal(jaxops.filter_logits(logits, **known), expected)


@each
@pytest.mark.parametrize("padding", [0, 300])
@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        (np.log([0.1, 0.2, 0.7]), {"top_p": 1e-8}, [2]),
        ([0, -200, -1e30], {"top_p": 1.0}, [0, 1, 2]),
        ([1, 5, 5], {"temperature": 0}, [1]),
        ([1, 5, 5], {"top_k": 1}, [1, 2]),
        (np.log([0.4, 0.3, 0.3]), {"top_k": 2, "top_p": 0.5}, [0, 1, 2]),
        (np.log([0.5, 0.3, 0.2]), {"top_p": 0.6, "min_p": 0.5}, [0, 1]),
        ([np.inf, 3, np.inf], {"top_p": 0.5}, [0, 2]),
        ([1, np.nan, 3], {"top_k": 1, "top_p": 0.1}, [0, 1, 2]),
        ([1, 2, 3], {"temperature": np.inf, "top_k": 2}, [1, 2]),
        ([-np.inf] * 3, {"top_k": 2, "top_p": 0.5}, []),
    ],
)
def test_hard_rows(logits, options, expected, padding, implementation):
    logits = np.pad(np.float32(logits), (0, padding), constant_values=-np.inf)
    filtered = jaxops.filter_logits(logits, **options, implementation=implementation)
    assert np.flatnonzero(filtered != -np.inf).tolist() == expected
    assert np.isnan(filtered).tolist() == np.isnan(logits).tolist()
    token = jaxops.sample(KEY, logits, **options, implementation=implementation).item()
    assert token in ([1] if np.isnan(logits).any() else expected or [0])


def test_the_best_of_computed_bfloat16_logits_is_kept(rng):
    def program(x, w):
        return jaxops.filter_logits(jnp.tanh(x) * w, top_k=1, top_p=0.1, min_p=1.0)

    x, w = (rng.normal(size=(64, 500)).astype(jnp.bfloat16) for _ in "xw")
    optimized = jax.jit(program, compiler_options={"xla_backend_optimization_level": 3})
    assert np.isfinite(optimized(x, w)).any(-1).all()


@pytest.mark.parametrize("name", ["vmap_last", "grad", "vmap_grad", "hessian"])
def test_transformations(name, rng):
    def ours(logits, temperature):
        return jaxops.filter_logits(logits, temperature=temperature, top_k=70)

    def expected(logits, temperature):
        kept = logits >= jnp.sort(logits)[:, -70, None]
        return jnp.where(kept, logits / temperature[:, None], -jnp.inf)

    check_transformation(
        name, ours, expected, rng.normal(size=(2, 200)).astype("f"), np.float32([1, 2])
    )


@pytest.mark.parametrize("per_row", [False, True])
def test_draws_follow_the_filtered_softmax(per_row):
    count, probabilities = 40_000, np.array([0.04, 0.36, 0.01, 0.25, 0.16, 0.18])
    logits = np.broadcast_to(np.log(probabilities).astype("f") + 50, (count, 6))
    key = jax.random.split(KEY, count) if per_row else KEY
    shares = np.bincount(jaxops.sample(key, logits, temperature=2.0, top_k=5), minlength=6) / count
    expected = np.sqrt(probabilities) * (probabilities > 0.01)
    np.testing.assert_allclose(shares, expected / expected.sum(), atol=4 * 0.5 / count**0.5)
    assert shares[2] == 0


def test_draws_reach_a_long_tail():
    logits = np.full(100_001, -17.5, "f")
    logits[77] = 0
    draw = lambda keys: jax.vmap(jaxops.sample, (0, None))(keys, logits)  # noqa: E731
    tokens = np.ravel(jax.lax.map(draw, jax.random.split(KEY, (20, 1000))))
    expected = len(tokens) * 1e5 * np.exp(-17.5)  # About 50.
    assert abs((tokens != 77).sum() - expected) < 4 * expected**0.5


def test_equal_bfloat16_logits_are_equally_likely():
    tokens = jaxops.sample(KEY, jnp.zeros((4000, 1000), jnp.bfloat16))
    assert abs(tokens.mean() - 499.5) < 4 * 289 / 4000**0.5


def test_a_tiny_temperature_is_greedy():
    assert jaxops.sample(KEY, np.float32([90, 100, 99]), temperature=1e-37) == 1


def test_a_row_with_its_own_key_ignores_the_batch(rng):
    logits, options = draw_rows(rng, 400, rows=12)
    keys = jax.random.split(KEY, 12)
    together = jaxops.sample(keys, logits, **options)
    alone = [
        jaxops.sample(keys[i], logits[i], **{name: x[i] for name, x in options.items()})
        for i in range(12)
    ]
    assert together.tolist() == [token.item() for token in alone]
    assert together.tolist() == jax.vmap(jaxops.sample)(keys, logits, **options).tolist()
    assert together.tolist() == jaxops.sample(jax.random.key_data(keys), logits, **options).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"temperature": np.nan}, "temperature must be"),
        ({"top_k": -2}, "top_k must be at least -1"),
        ({"top_k": 1.5}, "top_k must be integers"),
        ({"top_p": [0.5, 90]}, "top_p must be between 0 and 1"),
        ({"min_p": np.zeros(3)}, "min_p must broadcast"),
        ({"key": 0}, "key must be a PRNG key"),
        ({"key": jax.random.split(KEY, 3)}, "key must be one key, or one for each row"),
    ],
)
def test_errors(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxops.sample(**{"key": KEY, "logits": np.ones((2, 5)), **options})


def test_empty_axes():
    assert jaxops.filter_logits(np.ones((2, 0)), top_p=0.5).shape == (2, 0)
    assert jaxops.sample(KEY, np.ones((0, 500)), top_p=0.5).shape == (0,)
