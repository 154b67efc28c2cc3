"""The kernels of the CRF and CTC, at sizes that cross vectors and blocks, on every plan."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops.core.cpu import override_cpu
from jaxops.ports import paddle
from tests.llvm.kernels import BARE, PLANS
from tests.support import assert_close


def compare(program, plan, *arrays):
    def on(name):
        with jaxops.use_implementation(name):
            assert {x.implementation for x in jaxops.explain(program, *arrays)} >= {name}
            return jax.jit(program)(*arrays)

    with override_cpu(**plan):
        actual = on("llvm")
    assert_close(actual, on("reference"))


@pytest.mark.parametrize(
    ("tags", "steps", "plan"),
    [
        (75, 9, {"checked": False}),
        (17, 300, PLANS["avx512"]),
        pytest.param(37, 20, BARE, marks=pytest.mark.slow),
        pytest.param(1, 3, {}, marks=pytest.mark.slow),
    ],
)
def test_crf(tags, steps, plan, rng):
    def one_example(emissions, mask, transitions, start, end):
        def total(emissions, transitions, start, end):
            y = jaxops.crf_log_partition(emissions, transitions, start=start, end=end, mask=mask)
            return y @ jnp.linspace(-1, 2, len(y))

        options = {"start": start, "end": end, "mask": mask}
        return (
            jaxops.crf_decode(emissions, transitions, **options),
            jax.value_and_grad(total, range(4))(emissions, transitions, start, end),
            jaxops.crf_marginals(emissions, transitions, **options),
            paddle.crfdecoding(emissions, jnp.vstack([start, end, transitions])),
        )

    shapes = (2, 11, steps, tags), (tags, tags), tags, tags
    emissions, *shared = (rng.integers(-8, 8, shape).astype("f") / 2 for shape in shapes)  # Ties.
    emissions[:, ::3] *= 32
    shared[0][np.tril_indices(tags, -1)] = -np.inf  # So some tags fall far behind.
    mask = rng.random(shapes[0][:3]) < np.linspace(0, 1.2, 11)[:, None]
    compare(jax.vmap(one_example, (0, 0, None, None, None)), plan, emissions, mask, *shared)


@pytest.mark.parametrize(
    "plan",
    [{"checked": False}, PLANS["avx512"], pytest.param(BARE, marks=pytest.mark.slow)],
)
def test_ctc(plan, rng):
    def one_example(logits, labels, lengths, counts):
        options = {"lengths": lengths, "label_lengths": counts, "blank": 4}
        loss = functools.partial(jaxops.ctc_loss, labels=labels, **options)
        return jax.value_and_grad(loss)(logits), jaxops.ctc_align(logits, labels, **options)

    counts = np.int32([*range(35), -(2**31), 2**31 - 1, 3, 3, 9])
    lengths = np.int32([*rng.integers(30, 61, 35), 7, 2**31 - 1, -(2**31), 60, 60])
    logits, labels = rng.normal(size=(40, 60, 5)).astype("f"), rng.integers(4, size=(40, 34))
    logits[::4], labels[-2:, :2] = 0, [-(2**31), 2**31 - 1]  # Ties, and wild labels.
    compare(jax.vmap(one_example), plan, logits, labels.astype(np.int32), lengths, counts)
