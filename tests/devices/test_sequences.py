"""Recurrent layers and CRFs run each device's own sequences, to second order."""

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxops
from tests.support import assert_close, quick_jit

BATCH = 16


def lstm(x, lengths, weights):
    return jaxops.lstm(x, weights, lengths=lengths, reverse=True).hidden.sum((1, 2))


def crf(x, lengths, weights):
    tags, score = jaxops.crf_decode(x, weights, lengths=lengths)
    likelihood = jaxops.crf_log_likelihood(x, tags, weights, lengths=lengths)
    return score + likelihood


def speech(x, lengths, weights):
    hidden = jaxops.rnn(x, weights, lengths=lengths).hidden
    options = {"lengths": lengths, "label_lengths": lengths // 2}
    score = jaxops.ctc_align(hidden, [1, 2], **options).log_probability
    return jaxops.ctc_loss(hidden, [1, 2], **options) + score * jaxops.ctc_decode(x).count


def with_derivatives(f):
    """Returns the results, the gradients, and their derivatives in one direction."""

    def run(x, lengths, weights):
        def loss(x, weights):
            y = f(x, lengths, weights)
            return (y**2).sum(), y

        return jax.jvp(jax.grad(loss, (0, 1), has_aux=True), (x, weights), (x, weights))

    return quick_jit(run)


def check(f, arguments):
    expected = with_derivatives(f)(*arguments)
    specs = P("data"), P("data"), P()
    for kind in (AxisType.Auto, AxisType.Explicit, AxisType.Manual):
        manual = kind is AxisType.Manual
        mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto if manual else kind,))
        placed = jax.device_put(arguments, tuple(NamedSharding(mesh, spec) for spec in specs))
        with jax.set_mesh(mesh):
            function = jax.shard_map(f, in_specs=specs, out_specs=P("data")) if manual else f
            compiled = with_derivatives(function).lower(*placed).compile()
            assert "all-gather" not in compiled.as_text(), (f.__name__, kind)
            assert_close(compiled(*placed), expected)
            if kind is AxisType.Explicit:
                rows = jax.vmap(lambda x, n, w: f(x[None], n[None], w)[0], (0, 0, None))
                assert_close(quick_jit(rows)(*placed), expected[0][1])


@pytest.mark.parametrize("function", [lstm, crf, speech])
def test_sharded_batch(function, rng):
    def draw(*shape):
        return rng.normal(size=shape).astype("float32") / 2

    inputs = draw(BATCH, 4, 3), rng.integers(5, size=BATCH)
    layer = jaxops.LSTMWeights(draw(3, 8), draw(2, 8), draw(8), draw(6))
    stack = jaxops.RNNWeights.init(jax.random.key(0), "gru", 3, 3)
    check(function, (*inputs, {lstm: layer, crf: draw(3, 3), speech: stack}[function]))
