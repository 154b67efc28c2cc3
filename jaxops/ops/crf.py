"""Linear-chain conditional random fields: decoding, likelihood and marginals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import (
    accumulation_dtype,
    as_mask,
    as_positions,
    check_broadcasts_to,
    clamp_positions,
    is_concrete,
)
from jaxops.core.backends import Implementation
from jaxops.core.casts import nan_unless
from jaxops.core.foreign import accepts_foreign
from jaxops.core.sharding import vary_like
from jaxops.core.tracing import compiled, with_current_settings
from jaxops.numerics.logsumexp import finite_max
from jaxops.ops.crf_paths import BEST_PATH, BEST_PATHS, MARGINALS, SUMMED_PATHS
from jaxops.ops.parameters import as_optional_parameter, as_parameter, positive_size
from jaxops.ops.sequence_batch import (
    allowing_gathers,
    as_lengths,
    as_sequences,
    over_batch,
    within_lengths,
)


class CRFDecodeResult(NamedTuple):
    """The best tags and their score."""

    tags: Array
    score: Array


class _Scores(NamedTuple):
    emissions: Array
    transitions: Array
    start: Any
    end: Any


@accepts_foreign
def crf_decode(
    emissions: ArrayLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    n_best: int | None = None,
    implementation: Implementation | None = None,
) -> CRFDecodeResult:
    """Finds the tags y with the highest score, by Viterbi's algorithm.

        score(y) = start[y[0]] + sum(emissions[t, y[t]]) + sum(transitions[y[t-1], y[t]])
                   + end[y[-1]]

    A score of -inf forbids a tag or transition. Ties resolve to the lowest tag, choosing from the
    last step backward. The score is at least float32. Its gradient with respect to each term is the
    number of times that the returned path uses that term.

    Args:
        emissions: [..., T, N] for N tags.
        transitions: [N, N]; `transitions[i, j]` scores tag i followed by tag j.
        start: [N], zeros by default.
        end: [N], zeros by default.
        lengths: [...]. Later steps are masked.
        mask: boolean, broadcast to [..., T]. A step where it is false is skipped as if it were
            removed from the sequence, at any position and even if it holds NaN.
        n_best: returns the top n paths, best first, as `tags` [..., n, T] and `score` [..., n]. If
            there are fewer than n paths, the rest have tags of -1 and score -inf.
        implementation: the back end to use; by default the fastest that supports the call.

    Returns:
        `tags` [..., T], -1 at masked steps, and `score` [...]. The score is 0 for an empty
        sequence, and -inf if every path is forbidden.

    Example:
        >>> emissions = jnp.array([[2.0, 0.0], [0.0, 1.0], [0.0, 0.5]])
        >>> transitions = jnp.array([[0.0, -jnp.inf], [0.0, 0.0]])
        >>> tags, score = jaxops.crf_decode(emissions, transitions)
        >>> tags.tolist(), float(score)
        ([0, 0, 0], 2.0)
    """
    operands = _read(emissions, transitions, start, end, lengths, mask)
    count = None if n_best is None else positive_size(n_best, "n_best")
    if count is not None and count * operands[0].emissions.shape[-1] >= 2**31:
        raise ValueError(f"n_best times the number of tags must be below {2**31}, got {count}")
    return CRFDecodeResult(
        *_crf(*operands, None, task=_decode, count=count, implementation=implementation)
    )


@accepts_foreign
def crf_log_likelihood(
    emissions: ArrayLike,
    tags: ArrayLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the log-probability of `tags`: score(tags) - log(sum over y of exp(score(y))).

    The score and the other arguments are as in `crf_decode`. The gradient needs memory proportional
    to the size of `emissions`.

    Args:
        tags: integers [..., T] from 0 to N - 1; anything at masked steps. A concrete tag out of
            range raises, and a traced one gives NaN.

    Returns:
        [...], at least float32. An empty sequence gives 0. Forbidden tags give -inf,
        with finite gradients.

    Example:
        >>> ll = jaxops.crf_log_likelihood(jnp.zeros((3, 2)), [0, 1, 1], jnp.zeros((2, 2)))
        >>> round(float(jnp.exp(ll)), 3)
        0.125
    """
    scores, lengths, flags = _read(emissions, transitions, start, end, lengths, mask)
    tags = _read_tags(tags, scores.emissions.shape, lengths, mask)
    (result,) = _crf(
        scores, lengths, flags, tags, task=_log_likelihood, implementation=implementation
    )
    return result


@accepts_foreign
def crf_log_partition(
    emissions: ArrayLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns log(sum over y of exp(score(y))), with the score and arguments of `crf_decode`.

    Returns:
        [...], at least float32. An empty sequence gives 0, and one in which every path is
        forbidden gives -inf, with a gradient of 0.

    Example:
        >>> round(float(jnp.exp(jaxops.crf_log_partition(jnp.zeros((3, 2)), jnp.zeros((2, 2))))), 3)
        8.0
    """
    operands = _read(emissions, transitions, start, end, lengths, mask)
    return _crf(*operands, None, task=_log_partition, implementation=implementation)[0]


@accepts_foreign
def crf_marginals(
    emissions: ArrayLike,
    transitions: ArrayLike,
    *,
    start: ArrayLike | None = None,
    end: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    implementation: Implementation | None = None,
) -> Array:
    """Returns the probability of each tag at each step, by the forward-backward algorithm.

    A path's probability is proportional to exp(score). The score and the arguments are as in
    `crf_decode`.

    Returns:
        [..., T, N], of the dtype of `emissions`. It is 0 at masked steps, and throughout a sequence
        in which every path is forbidden.

    Example:
        >>> transitions = jnp.array([[0.0, -jnp.inf], [0.0, 0.0]])
        >>> np.asarray(jaxops.crf_marginals(jnp.zeros((3, 2)), transitions)).round(2)
        array([[0.25, 0.75],
               [0.5 , 0.5 ],
               [0.75, 0.25]], dtype=float32)
    """
    return _crf(
        *_read(emissions, transitions, start, end, lengths, mask),
        None,
        task=_marginals,
        implementation=implementation,
    )[0]


def as_emissions(emissions: Any, name: str) -> Array:
    """Reads the scores [..., T, N] of at least one tag."""
    emissions = as_sequences(emissions, name, "[..., T, N]")
    if emissions.shape[-1] == 0:
        raise ValueError(f"{name} must score at least one tag, got shape {emissions.shape}")
    return emissions


def _read(
    emissions: Any, transitions: Any, start: Any, end: Any, lengths: Any, mask: Any
) -> tuple[_Scores, Any, Any]:
    emissions = as_emissions(emissions, "emissions")
    batch, (steps, n) = emissions.shape[:-2], emissions.shape[-2:]
    scores = _Scores(
        emissions,
        as_parameter(transitions, "transitions", "[N, N]", (n, n)),
        as_optional_parameter(start, "start", "[N]", (n,)),
        as_optional_parameter(end, "end", "[N]", (n,)),
    )
    if mask is not None:
        mask = as_mask(mask, "mask")
        check_broadcasts_to(mask.shape, (*batch, steps), "mask", "[..., T]")
    return scores, as_lengths(lengths, batch, steps), mask


def _read_tags(tags: Any, shape: tuple[int, ...], lengths: Any, mask: Any) -> Any:
    tags = as_positions(tags, "tags")
    check_broadcasts_to(tags.shape, shape[:-1], "tags", "[..., T]")
    if is_concrete((tags, lengths, mask)) and not any(map(jax.export.is_symbolic_dim, shape)):
        used = np.broadcast_to(True if mask is None else np.asarray(mask), shape[:-1])
        if lengths is not None:
            used = used & (np.arange(shape[-2]) < lengths[..., None])
        wrong = np.broadcast_to(tags, used.shape)[used & ((tags < 0) | (tags >= shape[-1]))]
        if wrong.size:
            raise ValueError(
                f"tags must be between 0 and {shape[-1] - 1} for {shape[-1]} tags, got {wrong[0]}; "
                "leave padding out with lengths or mask"
            )
    return tags


@compiled
def _crf(
    scores: _Scores,
    lengths: Array | None,
    mask: Array | None,
    tags: Array | None,
    *,
    task: Callable[..., Sequence[Array]],
    implementation: Implementation | None,
    count: int | None = None,
) -> Sequence[Array]:
    """Runs `task` with one batch axis, all scores filled in, finite padding and T >= 1."""
    shape, dtype = scores.emissions.shape, scores.emissions.dtype
    if task is not _marginals:  # A score grows with the length; a probability does not.
        dtype = accumulation_dtype(dtype)
    batch, (steps, n) = shape[:-2], shape[-2:]
    wide = accumulation_dtype(*(x.dtype for x in jax.tree.leaves(scores)))

    def rows(batched: Any, shared: Any) -> list[Array]:
        emissions, lengths, mask, tags = batched
        valid = jnp.ones(emissions.shape[:2], bool) if mask is None else mask
        if lengths is not None:
            valid &= within_lengths(lengths, steps)
        emissions = jnp.where(valid[:, :, None], emissions, 0).astype(wide)
        shared = [jnp.zeros(n, wide) if x is None else x.astype(wide) for x in shared]
        if steps == 0:  # An empty time axis is replaced by one masked step.
            emissions, valid, tags = jax.tree.map(
                lambda x: jnp.zeros((x.shape[0], 1, *x.shape[2:]), x.dtype),
                (emissions, valid, tags),
            )
        wide_scores, valid, tags = vary_like((_Scores(emissions, *shared), valid, tags))
        first, *rest = task(wide_scores, valid, count or tags, implementation)
        if steps == 0 and first.ndim > 1:
            first = first[:, :0] if task is _marginals else first[..., :0]
        results = [first, *rest]
        return [y.astype(dtype) if y.dtype == wide else y for y in results]

    batched = (
        scores.emissions,
        None if lengths is None else jnp.broadcast_to(lengths, batch),
        *jax.tree.map(lambda x: jnp.broadcast_to(x, shape[:-1]), (mask, tags)),
    )
    return over_batch(
        allowing_gathers(rows), batch, batched, scores[1:], num_results=2 if task is _decode else 1
    )


def _decode(
    scores: _Scores, valid: Array, count: int | None, implementation: Implementation | None
) -> tuple[Array, Array]:
    operands, some = lax.stop_gradient(scores)._asdict() | {"valid": valid}, valid.any(1)
    if count is None:
        tags, score = dispatch.run(BEST_PATH, "crf_decode", operands, implementation)
        score = _along_path(jnp.where(some, score, 0), scores, valid, tags)
        return jnp.where(valid, tags, -1), score
    tags, score = dispatch.run(BEST_PATHS, "crf_decode", operands, implementation, count=count)
    # An empty sequence has one path.
    score = jnp.where(some[:, None], score, jnp.where(jnp.arange(count) == 0, 0, -jnp.inf))
    used = valid[:, None] & (score != -jnp.inf)[:, :, None]
    score = jax.vmap(_along_path, (1, None, 1, 1), 1)(score, scores, used, tags)
    return jnp.where(used, tags, -1), score


def _along_path(score: Array, scores: _Scores, valid: Array, tags: Array) -> Array:
    """Returns the precomputed `score`. The path's terms are only needed for its derivative."""

    @with_current_settings
    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        return attach(*primals), _step_scores(tangents[1], *primals[2:]).sum(1)

    attach: Any = jax.custom_jvp(lambda score, scores, valid, tags: score)
    attach.defjvp(rule)
    return attach(score, scores, valid, tags)


def _log_partition(
    scores: _Scores, valid: Array, _: None, implementation: Implementation | None
) -> tuple[Array]:
    operands = _centred(scores)._asdict() | {"valid": valid}
    shifts, rest = dispatch.run(
        SUMMED_PATHS, "crf_log_partition", operands, implementation, marginals=False
    )
    taken_out = (shifts + finite_max(scores.emissions, axis=2)[:, :, 0]).sum(1)
    return (jnp.where(valid.any(1), taken_out + rest, 0),)


def _log_likelihood(
    scores: _Scores, valid: Array, tags: Array, implementation: Implementation | None
) -> tuple[Array]:
    scores, n = _centred(scores), scores.transitions.shape[0]
    tags = clamp_positions(tags, -1, n)
    unknown = (valid & ((tags < 0) | (tags == n))).any(1)
    operands = scores._asdict() | {"valid": valid}
    shifts, rest = dispatch.run(
        SUMMED_PATHS, "crf_log_likelihood", operands, implementation, marginals=False
    )
    rest = jnp.where(valid.any(1), rest, 0)
    # Subtract at each step, since both totals grow with the length and their difference need not.
    terms = _step_scores(scores, valid, jnp.clip(tags, 0, n - 1)) - shifts
    # Where every path is forbidden the terms sum to -inf, and that is the result.
    result = terms.sum(1) - jnp.where(rest == -jnp.inf, 0, rest)
    return (nan_unless(~unknown, result),)


def _marginals(
    scores: _Scores, valid: Array, _: None, implementation: Implementation | None
) -> Sequence[Array]:
    operands = _centred(scores)._asdict() | {"valid": valid}
    return dispatch.run(MARGINALS, "crf_marginals", operands, implementation, marginals=True)


def _centred(scores: _Scores) -> _Scores:
    """Subtracts each step's largest emission, which keeps the probabilities and gains precision."""
    return scores._replace(emissions=scores.emissions - finite_max(scores.emissions, axis=2))


def _step_scores(scores: _Scores, valid: Array, tags: Array) -> Array:
    """Returns what each step [B, T] adds to the score of `tags`. It is linear in `scores`."""
    step = jnp.arange(valid.shape[1])
    latest = lax.cummax(jnp.where(valid, step, -1), axis=1)
    previous = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    previous_tags = jnp.take_along_axis(tags, jnp.maximum(previous, 0), axis=1)
    arriving = jnp.where(previous < 0, scores.start[tags], scores.transitions[previous_tags, tags])
    emitted = jnp.take_along_axis(scores.emissions, tags[:, :, None], axis=2)[:, :, 0]
    leaving = jnp.where(step == latest[:, -1:], scores.end[tags], 0)
    return jnp.where(valid, arriving + emitted + leaving, 0)
