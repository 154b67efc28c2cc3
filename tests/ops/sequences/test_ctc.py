"""CTC against every path, and at length against a recursion in NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import ctc_align, ctc_decode, ctc_loss
from tests.backends import on
from tests.support import TRANSFORMATIONS, assert_close, check_transformation, temporaries

each = on("llvm", "xla", "reference")
# The steps, and the labels.
TARGETS = [
    (5, [0, 2]),
    (5, [2, 2, 0]),
    (3, [0, 0]),
    (2, [0, 0]),
    (4, []),
    (0, []),
    (0, [2]),
    (1, [2]),
]
BLANK = 1
OPTIONS = {
    "labels": np.array([[*labels, -1, 77, 1][:3] for _, labels in TARGETS]),
    "lengths": np.array([steps for steps, _ in TARGETS]),
    "label_lengths": np.array([len(labels) for _, labels in TARGETS]),
    "blank": BLANK,
}
PADDING = np.where(np.arange(5) < OPTIONS["lengths"][:, None], 0, np.nan)[..., None].astype("f")


def collapsed(path, blank=BLANK):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def scored_paths(logits, steps, labels):
    paths = [p for p in itertools.product(range(3), repeat=steps) if collapsed(p) == labels]
    paths = np.array(paths, int).reshape(len(paths), steps)
    return paths, jax.nn.log_softmax(logits)[np.arange(steps), paths].sum(1)


def enumerated(logits):
    scores = (scored_paths(x, *target)[1] for x, target in zip(logits, TARGETS, strict=True))
    return jnp.stack([-jax.nn.logsumexp(s) if len(s) else 0.0 for s in scores])


@pytest.mark.parametrize(
    ("name", "implementation"),
    [
        *(pytest.param(name, "xla", marks=pytest.mark.slow) for name in TRANSFORMATIONS),
        *itertools.product(["jit", "vmap_grad"], [None, "reference"]),
    ],
)
def test_the_loss_is_the_sum_over_all_paths(name, implementation, rng):
    def ours(logits):
        options = OPTIONS | {"zero_infinity": True, "implementation": implementation}
        return ctc_loss(logits + PADDING, **options)

    check_transformation(name, ours, enumerated, rng.normal(size=(len(TARGETS), 5, 3)).astype("f"))


@on("llvm", "reference")
def test_the_alignment_is_the_best_path(rng):
    logits = rng.normal(size=(len(TARGETS), 5, 3)).astype("f")
    results = ctc_align(logits + PADDING, **OPTIONS)
    for x, target, classes, score in zip(logits, TARGETS, *results, strict=True):
        paths, scores = scored_paths(x, *target)
        best = paths[scores.argmax()].tolist() if len(paths) else []
        assert classes.tolist() == best + [-1] * (5 - len(best))
        assert_close(score, scores.max(initial=-np.inf))


def by_recursion(log_probs, labels, combine):
    classes = np.insert(labels, np.arange(len(labels) + 1), 0)
    skips = np.where(classes[2:] != classes[:-2], 0, -np.inf)
    alpha = np.where(np.arange(len(classes)) == 0, 0.0, -np.inf)
    for row in log_probs:
        alpha = combine.reduce(
            [alpha, [-np.inf, *alpha[:-1]], [-np.inf] * 2 + [*alpha[:-2] + skips]]
        )
        alpha += row[classes]
    return combine(*alpha[-2:])


@pytest.mark.slow
@each
def test_long_and_widely_spread_logits(implementation, rng):
    logits, labels = 30 * rng.normal(size=(900, 5)).astype("f"), rng.integers(1, 5, 200)
    logits[::7, 2] = -np.inf
    log_probs = logits - np.logaddexp.reduce(logits.astype(float), 1, keepdims=True)
    loss = functools.partial(ctc_loss, labels=labels, implementation=implementation)
    value, gradient = jax.value_and_grad(loss)(logits + 0)
    assert_close(-value, by_recursion(log_probs, labels, np.logaddexp))
    with jax.enable_x64(True):
        exact = jax.grad(functools.partial(loss, implementation="reference"))(logits.astype(float))
    # Scores of thousands have four decimals in float32.
    np.testing.assert_allclose(gradient, exact, atol=1e-3)
    classes, score = ctc_align(logits, labels, implementation=implementation)
    assert collapsed(classes.tolist(), 0) == labels.tolist()
    assert_close(score, by_recursion(log_probs, labels, np.maximum))


@each
def test_labels_that_cannot_fit_give_infinity_and_no_gradient(implementation):
    loss = functools.partial(ctc_loss, labels=[1, 1], implementation=implementation)
    value, gradient = jax.value_and_grad(loss)(jnp.zeros((2, 2), jnp.bfloat16))
    assert (value, value.dtype) == (np.inf, np.float32)
    assert not gradient.any()


@each
def test_a_nan_that_takes_part_shows(implementation):
    logits = jnp.zeros((2, 4, 3)).at[0, 1, 2].set(jnp.nan)
    assert jnp.isnan(ctc_loss(logits, [1], implementation=implementation)).tolist() == [True, False]
    assert jnp.isnan(ctc_align(logits, [1])[1]).tolist() == [True, False]


@pytest.mark.parametrize("label", [-1, 2, 3])
def test_a_bad_label_raises_or_gives_nan(label):
    logits, labels = jnp.zeros((4, 3)), np.array([0, label])
    with pytest.raises(ValueError, match=f"labels must be .* not the blank 2, got {label}"):
        ctc_loss(logits, labels, blank=-1)
    assert jnp.isnan(jax.jit(functools.partial(ctc_loss, blank=2))(logits, labels))
    assert jnp.isnan(jax.jit(functools.partial(ctc_align, blank=2))(logits, labels)[1])


@pytest.mark.parametrize(("steps", "labels"), [(0, []), (0, [1]), (3, [])])
def test_empty_axes(steps, labels):
    logits, expected = jnp.zeros((2, steps, 2)), np.full(2, np.inf if labels else steps * np.log(2))
    assert_close(ctc_loss(logits, labels), expected)
    assert_close(ctc_align(logits, labels), (np.zeros((2, steps), int), -expected))
    assert ctc_decode(logits).count.tolist() == [0, 0]


def test_greedy_decoding(rng):
    logits, lengths = rng.normal(size=(2, 3, 50, 3)), np.array([50, 0, 17])
    labels, counts = ctc_decode(logits, lengths=lengths, blank=BLANK)
    for i in np.ndindex(2, 3):
        expected = collapsed(logits[i][: lengths[i[1]]].argmax(1))
        assert labels[i].tolist() == expected + [-1] * (50 - len(expected))
        assert counts[i] == len(expected)


def test_aligning_ten_minutes_of_speech_takes_under_a_gibibyte():
    logits, labels = jax.ShapeDtypeStruct((30000, 32), "f"), jax.ShapeDtypeStruct((8000,), "i")
    assert temporaries(ctc_align, logits, labels) < 2**30


@pytest.mark.torch
def test_against_pytorch(rng):
    torch = pytest.importorskip("torch")
    logits, labels = rng.normal(size=(3, 60, 9)).astype("f"), rng.integers(1, 9, (3, 20))
    lengths, counts, x = (
        [60, 45, 30],
        [20, 0, 11],
        torch.tensor(logits, dtype=float, requires_grad=True),
    )
    log_probs = x.log_softmax(2).transpose(0, 1)
    loss = torch.nn.functional.ctc_loss(
        log_probs, torch.tensor(labels), lengths, counts, reduction="sum"
    )
    ours = functools.partial(ctc_loss, labels=labels, lengths=lengths, label_lengths=counts)
    expected = loss.item(), torch.autograd.grad(loss, x)[0].numpy()
    assert_close(jax.value_and_grad(lambda x: ours(x).sum())(logits), expected)
