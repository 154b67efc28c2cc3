import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import (
    crf_decode,
    crf_log_likelihood,
    crf_log_partition,
    crf_marginals,
)
from tests.backends import on
from tests.golden import assert_matches, golden_cases, widened, with_gradients
from tests.support import assert_close, assert_each_close, check_transformation

each = on("llvm", "xla", "reference")


def problem(rng, batch=(), steps=4, n=3):
    """Returns emissions, transitions, start and end."""
    return [rng.normal(size=s).astype(np.float32) for s in ((*batch, steps, n), (n, n), n, n)]


def all_three(emissions, transitions, start, end, *, tags, **options):
    options |= {"start": start, "end": end}
    return (
        *crf_decode(emissions, transitions, **options),
        crf_log_likelihood(emissions, tags, transitions, **options),
        crf_marginals(emissions, transitions, **options),
    )


def enumerated(emissions, transitions, start, end, *, tags, mask, xp=jnp):
    """Does what `all_three` does for one sequence, by scoring every path."""
    kept, n = np.flatnonzero(mask), len(transitions)
    if not kept.size:
        return np.full(len(mask), -1), 0.0, 0.0, np.zeros(emissions.shape)

    def score(y):
        y = y[..., kept]
        inner = emissions[kept, y].sum(-1) + transitions[y[..., :-1], y[..., 1:]].sum(-1)
        return start[y[..., 0]] + inner + end[y[..., -1]]

    paths = np.array(list(itertools.product(*(range(n) if used else [-1] for used in mask))))
    scores = score(paths)
    total = xp.exp(scores).sum()
    marginals = xp.tensordot(xp.exp(scores) / total, paths[..., None] == np.arange(n), 1)
    return xp.asarray(paths)[scores.argmax()], scores.max(), score(tags) - xp.log(total), marginals


def paddle_scores(transition):
    return {"start": transition[0], "end": transition[1], "transitions": transition[2:]}


@golden_cases("paddle_crf_decoding")
def test_golden_decoding(case):
    scores = paddle_scores(case["transition"])
    tags, _ = crf_decode(case["emission"], **scores, lengths=case["lengths"])
    real = np.arange(tags.shape[1]) < case["lengths"][:, None]
    assert_matches(tags, np.where(real, case["path"], -1))
    assert_matches(real & (tags == case["label"]), case["match"])


@golden_cases("paddle_linear_chain_crf")
def test_golden_likelihood(case, x64):
    def nll(inputs):
        scores = paddle_scores(inputs[1])
        return -crf_log_likelihood(inputs[0], case["label"], **scores, lengths=case["lengths"])

    inputs = widened((case["emission"], case["transition"]))
    out, gradients = with_gradients(nll, inputs, case["d_nll"])
    for name, actual in zip(("nll", "d_emission", "d_transition"), (out, *gradients), strict=True):
        assert_matches(actual, case[name])


@each
def test_every_mask_agrees_with_enumeration(rng):
    masks = np.array(list(itertools.product([False, True], repeat=4))).reshape(4, 4, 4)
    emissions, *shared = problem(rng, (4, 4))
    tags = np.where(masks, rng.integers(3, size=masks.shape), -100)
    spoilt = np.where(masks[..., None], emissions, np.nan)
    actual = all_three(spoilt, *shared, tags=tags, mask=masks)
    for i in np.ndindex(4, 4):
        expected = enumerated(emissions[i], *shared, tags=tags[i], mask=masks[i], xp=np)
        assert_close([np.asarray(y)[i] for y in actual], expected)
        assert_each_close(np.asarray(actual[-1])[i], expected[-1])


@pytest.mark.parametrize("name", ["vmap", "hessian"])
def test_transformations(rng, name):
    options = {"tags": np.array([0, 2, 0, 1]), "mask": np.array([False, True, False, True])}
    functions = (functools.partial(f, **options) for f in (all_three, enumerated))
    check_transformation(name, *functions, *problem(rng))


@each
def test_left_to_right_with_nan_padding(rng):
    emissions, transitions, start, end = problem(rng, steps=5)
    transitions[np.tril_indices(3, -1)] = transitions[0, 2] = start[1:] = end[:2] = -np.inf
    mask, tags = np.array([False, True, True, True, True]), np.array([9, 0, 1, 1, 2])

    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(f, *scores):
        out, pull = jax.vjp(lambda *xs: f(*xs, tags=tags, mask=mask)[1:], *scores)
        return out, pull(out)

    spoilt = np.where(mask[:, None], emissions, np.nan)
    actual = both_passes(all_three, spoilt, transitions, start, end)
    assert all(np.isfinite(y).all() for y in jax.tree.leaves(actual))
    assert_close(actual, both_passes(enumerated, emissions, transitions, start, end))


@each
def test_every_path_forbidden(rng):
    emissions, transitions, start, end = problem(rng)
    run = functools.partial(all_three, tags=np.zeros(4, int))
    transitions[:] = -np.inf
    _, score, likelihood, marginals = run(emissions, transitions, start, end)
    assert score == likelihood == -np.inf
    assert not marginals.any()
    assert np.isfinite(jax.grad(crf_log_likelihood)(emissions, np.zeros(4, int), transitions)).all()


@pytest.mark.parametrize("which", range(4))
@each
def test_a_nan_that_takes_part_is_kept(rng, which):
    scores = problem(rng)
    scores[which].flat[-1] = np.nan
    for result in all_three(*scores, tags=np.zeros(4, int))[1:]:
        assert np.isnan(result).any()


@pytest.mark.slow
@each
def test_long_sequences_and_large_scores_lose_no_digits(rng):
    emissions, *shared = problem(rng, steps=4000)
    scores = [emissions * 30 + 1e4, *shared]
    tags = emissions.argmax(1)
    actual = all_three(*scores, tags=tags)[2:]
    with jax.enable_x64(True):
        assert_close(actual, all_three(*(x.astype(float) for x in scores), tags=tags)[2:])


@each
def test_a_state_that_lies_far_behind_can_still_win():
    # Its probability falls to exp(-1000), and then it is the only way to the end.
    emissions = np.array([[0, -500], [0, -500], [-np.inf, 0]], np.float32)
    transitions = np.where(np.eye(2), 0, -np.inf)
    assert crf_log_likelihood(emissions, [1, 1, 1], transitions) == 0
    assert crf_marginals(emissions, transitions).tolist() == [[0, 1]] * 3


def test_many_tags(rng):
    emissions, transitions, *_ = problem(rng, steps=2, n=70)
    scores = emissions[0][:, None] + transitions + emissions[1]
    tags, score = crf_decode(emissions, transitions)
    assert tags.tolist() == list(divmod(scores.argmax(), 70))
    assert_close(score, scores.max())


def test_lengths_and_mask_intersect(rng):
    scores, tags = problem(rng, (3,)), np.zeros((3, 4), np.uint8)
    mask, lengths = np.array([True, False, True, True]), np.array([-1, 3, 77], np.int8)
    actual = jax.jit(all_three)(*scores, tags=tags, mask=mask, lengths=lengths)
    assert_close(
        actual, all_three(*scores, tags=tags, mask=mask & (np.arange(4) < lengths[:, None]))
    )


@pytest.mark.parametrize(("batch", "steps"), [(2, 0), (0, 3)])
def test_empty_axes(rng, batch, steps):
    tags = np.zeros((batch, steps), int)
    actual = all_three(*problem(rng, (batch,), steps), tags=tags)
    assert_close(actual, (tags, np.zeros(batch), np.zeros(batch), np.zeros((batch, steps, 3))))


@each
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_scores_are_at_least_float32(dtype):
    emissions, transitions = (
        jnp.tile(jnp.array([25, 0], dtype), (3000, 1)),
        jnp.zeros((2, 2), dtype),
    )
    score = crf_decode(emissions, transitions).score
    likelihood = crf_log_likelihood(emissions, np.ones(3000, int), transitions)
    assert [y.dtype for y in (score, likelihood)] == [jnp.float32] * 2
    assert_each_close([score, likelihood], [75_000, -75_000])
    assert crf_marginals(emissions[:2], transitions).dtype == dtype


@each
@pytest.mark.parametrize("level", ["emissions", "transitions"])
def test_a_long_path_keeps_a_small_lead(level):
    offsets = np.float32([-100, 0] if level == "emissions" else [0, -100])
    emissions = np.tile(offsets[0] + np.float32([0, 0.01]), (4000, 1))
    tags, score = crf_decode(emissions, np.full((2, 2), offsets[1]))
    assert (tags == 1).all()
    assert_each_close(score, emissions[:, 1].sum(dtype=float) + 3999 * offsets[1])


@on("llvm", "xla")
def test_the_gradient_keeps_no_square_of_tags_for_each_step(rng):
    emissions, transitions, *_ = problem(rng, steps=256, n=64)
    gradient = jax.jit(jax.grad(crf_log_likelihood, (0, 2)))
    compiled = gradient.lower(emissions, np.zeros(256, int), transitions).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * emissions.nbytes


def test_tags_out_of_range(rng):
    emissions, transitions, *_ = problem(rng)
    for tag in (3, -1):
        tags = np.array([0, 1, tag, 2])
        with pytest.raises(ValueError, match=f"tags must be between 0 and 2 .* got {tag}"):
            crf_log_likelihood(emissions, tags, transitions)
        assert np.isnan(jax.jit(crf_log_likelihood)(emissions, tags, transitions))
        assert np.isfinite(crf_log_likelihood(emissions, tags, transitions, lengths=2))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"transitions": np.ones((5, 3))}, ValueError, r"transitions .* \(3, 3\), got \(5, 3\)"),
        ({"start": np.ones(2)}, ValueError, "start must have shape"),
        ({"emissions": np.ones(3)}, ValueError, "emissions must have shape"),
        ({"mask": np.ones(4)}, TypeError, "mask must be boolean"),
        ({"mask": np.ones(3, bool)}, ValueError, "mask must broadcast"),
        ({"lengths": 5}, ValueError, "lengths must be between 0 and 4"),
        ({"tags": np.zeros(4)}, TypeError, "tags must be integers"),
        ({"tags": np.zeros(5, int)}, ValueError, "tags must"),
    ],
)
def test_bad_arguments(options, error, message):
    good = {"emissions": np.ones((4, 3)), "tags": np.zeros(4, int), "transitions": np.ones((3, 3))}
    with pytest.raises(error, match=message):
        crf_log_likelihood(**good | options)


def all_paths(emissions, transitions, start, end, mask):
    """Returns every path of one sequence, and its score."""
    kept, n = np.flatnonzero(mask), len(transitions)
    paths = np.array(list(itertools.product(*(range(n) if used else [-1] for used in mask))))
    y = paths[:, kept]
    inner = emissions[kept, y].sum(-1) + transitions[y[:, :-1], y[:, 1:]].sum(-1)
    return paths, inner + (start[y[:, 0]] + end[y[:, -1]] if kept.size else 0)


def test_the_best_few_and_the_partition_function_agree_with_enumeration(rng):
    masks = np.array(list(itertools.product([False, True], repeat=4)))
    emissions, transitions, start, end = problem(rng, (16,))
    transitions[0, 1] = start[2] = -np.inf
    spoilt = np.where(masks[..., None], emissions, np.nan)
    options = {"start": start, "end": end, "mask": masks}
    tags, best = crf_decode(spoilt, transitions, **options, n_best=7)
    totals = crf_log_partition(spoilt, transitions, **options)
    for i, mask in enumerate(masks):
        paths, scores = all_paths(emissions[i], transitions, start, end, mask)
        order = np.argsort(-scores)[: min(7, np.isfinite(scores).sum())]
        assert tags[i].tolist() == paths[order].tolist() + [[-1] * 4] * (7 - len(order))
        assert_close(best[i], np.pad(scores[order], (0, 7 - len(order)), constant_values=-np.inf))
        assert_close(totals[i], np.logaddexp.reduce(scores))


@on("llvm", "xla")
def test_their_gradients(rng):
    mask = np.array([True, False, True, True])

    def ours(emissions, transitions, start, end):
        options = {"start": start, "end": end, "mask": mask}
        best = crf_decode(emissions, transitions, **options, n_best=3).score
        return best, crf_log_partition(emissions, transitions, **options)

    def expected(*scores):
        _, scores = all_paths(*scores, mask)
        return jax.lax.top_k(scores, 3)[0], jax.nn.logsumexp(scores)

    check_transformation("grad", ours, expected, *problem(rng))


def test_the_first_of_the_best_few_breaks_ties_as_the_best_does(rng):
    emissions, transitions = (rng.integers(2, size=s).astype("f") for s in [(9, 30, 4), (4, 4)])
    few = crf_decode(emissions, transitions, n_best=4)
    assert_close([y[:, 0] for y in few], crf_decode(emissions, transitions))
    assert crf_decode(emissions[:, :0], transitions, n_best=2).tags.shape == (9, 2, 0)


@pytest.mark.parametrize("gap", [40, 70, 95, 200, 1e4])
@on("llvm", "xla")
def test_a_path_that_falls_far_behind_may_still_win(gap):
    """Products of exponentials would lose it, or the rare transition."""
    emissions = np.float32([[0, -gap], [0, -gap], [-3 * gap, 0]])
    for transitions in np.float32([[[0, -np.inf], [-np.inf, 0]], [[0, -gap], [-gap, 0]]]):
        zeros, mask = np.zeros(2, "f"), np.ones(3, bool)
        with jax.enable_x64(True):
            exact = lambda *xs: jax.nn.logsumexp(all_paths(*xs, zeros, zeros, mask)[1])  # noqa: B023, E731
            total, gradients = jax.value_and_grad(exact, (0, 1))(*widened((emissions, transitions)))
        actual = jax.value_and_grad(crf_log_partition, (0, 1))(emissions, transitions)
        assert_close(actual, (total, gradients))
        assert_close(crf_marginals(emissions, transitions), gradients[0])
