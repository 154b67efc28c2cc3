"""The recurrent layers, the CRF and CTC, beside stock JAX and PyTorch."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

import jaxops
from benchmarks import onnx_runtime
from benchmarks.harness import Case

STEPS = UNITS = 256
_STOCK, _XLA = "stock JAX", '"xla"'


def _scan_lstm(x: Array, weight_x: Array, weight_h: Array, bias: Array) -> Array:
    def step(state: tuple[Array, Array], x_t: Array) -> tuple[tuple[Array, Array], Array]:
        h, c = state
        g, i, f, o = jnp.split(x_t @ weight_x + h @ weight_h + bias, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros = jnp.zeros((len(x), len(weight_h)))
    return lax.scan(step, (zeros, zeros), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def _scan_gru(x: Array, weight_x: Array, weight_h: Array, bias: Array) -> Array:
    def step(h: Array, x_t: Array) -> tuple[Array, Array]:
        xu, xr, xs = jnp.split(x_t @ weight_x + bias, 3, axis=1)
        hu, hr, hs = jnp.split(h @ weight_h, 3, axis=1)
        u = jax.nn.sigmoid(xu + hu)
        h = u * h + (1 - u) * jnp.tanh(xs + jax.nn.sigmoid(xr + hr) * hs)
        return h, h

    return lax.scan(step, jnp.zeros((len(x), len(weight_h))), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def _gradient(layer: Callable[..., Array]) -> Callable[..., Any]:
    """Gives the mean of the result's squares, and its gradients."""
    return lambda *inputs: jax.value_and_grad(lambda xs: jnp.square(layer(*xs)).mean())(inputs)


def _recurrent(layer: str, batch: int, gradient: bool, units: int = UNITS) -> Case:
    width = units * (4 if layer == "LSTM" else 3)
    scan = _scan_lstm if layer == "LSTM" else _scan_gru

    def inputs(rng: np.random.Generator) -> list[Any]:
        shapes = [(units, width), (units, width), (width,)]
        weights = [rng.uniform(-1, 1, shape) / units**0.5 for shape in shapes]
        return [x.astype(np.float32) for x in (rng.normal(size=(batch, STEPS, units)), *weights)]

    def ours(x: Array, *weights: Any) -> Array:
        if layer == "LSTM":
            return jaxops.lstm(x, jaxops.LSTMWeights(*weights)).hidden
        return jaxops.gru(x, jaxops.GRUWeights(*weights)).hidden

    return Case(
        f"{layer}, batch {batch}, {STEPS} steps, {units} units" + ", with gradient" * gradient,
        inputs,
        _gradient(ours) if gradient else ours,
        {_STOCK: _gradient(scan) if gradient else scan},
        floor=1,
        against=("ONNX Runtime", "PyTorch") if units == UNITS else (),
        torch=("benchmarks.sequences_torch:recurrent", {"layer": layer, "gradient": gradient}),
        onnx=onnx_runtime.lstm if layer == "LSTM" and not gradient else None,
    )


def _on_xla(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Array) -> Any:
        with jaxops.use_implementation("xla"):
            return function(*inputs)

    return call


def _scan_viterbi(emissions: Array, transitions: Array) -> Array:
    def forward(alpha: Array, emission: Array) -> tuple[Array, Array]:
        sums = alpha[:, :, None] + transitions
        return sums.max(1) + emission, sums.argmax(1)

    def back(tag: Array, pointer: Array) -> tuple[Array, Array]:
        return jnp.take_along_axis(pointer, tag[:, None], axis=1)[:, 0], tag

    alpha, pointers = lax.scan(forward, emissions[:, 0], emissions.swapaxes(0, 1)[1:])
    first, tags = lax.scan(back, alpha.argmax(1), pointers, reverse=True)
    return jnp.concatenate([first[None], tags]).T


def _crf_inputs(batch: int, tags: int, rng: np.random.Generator) -> list[Any]:
    return [rng.normal(size=s).astype(np.float32) for s in ((batch, STEPS, tags), (tags, tags))]


def _viterbi(batch: int, tags: int) -> Case:
    def ours(*scores: Array) -> Array:
        return jaxops.crf_decode(*scores).tags

    return Case(
        f"Viterbi, batch {batch}, {STEPS} steps, {tags} tags",
        functools.partial(_crf_inputs, batch, tags),
        ours,
        {_XLA: _on_xla(ours), _STOCK: _scan_viterbi},
        floor=1.5,
        torch=("benchmarks.sequences_torch:viterbi", {}),
    )


def _scan_log_likelihood(emissions: Array, transitions: Array) -> Array:
    def step(alpha: Array, emission: Array) -> tuple[Array, None]:
        return jax.nn.logsumexp(alpha[:, :, None] + transitions, axis=1) + emission, None

    alpha, _ = lax.scan(step, emissions[:, 0], emissions.swapaxes(0, 1)[1:])
    score = emissions[:, :, 0].sum(1) + (STEPS - 1) * transitions[0, 0]
    return score - jax.nn.logsumexp(alpha, axis=1)


def _likelihood(batch: int, tags: int) -> Case:
    def ours(emissions: Array, transitions: Array) -> Array:
        return jaxops.crf_log_likelihood(emissions, np.zeros(STEPS, int), transitions)

    return Case(
        f"CRF likelihood, batch {batch}, {STEPS} steps, {tags} tags, with gradient",
        functools.partial(_crf_inputs, batch, tags),
        _gradient(ours),
        {_XLA: _on_xla(_gradient(ours)), _STOCK: _gradient(_scan_log_likelihood)},
        floor=1.5,
        torch=("benchmarks.sequences_torch:likelihood", {}),
        tolerance=1e-3,  # The peers' scores grow with length, and lose digits.
    )


def _ctc(batch: int = 16, steps: int = 400, labels: int = 80, classes: int = 32) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        logits = rng.standard_normal((batch, steps, classes), np.float32)
        return [logits, rng.integers(1, classes, (batch, labels), np.int32)]

    def stock(logits: Array, labels: Array) -> Array:
        return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape))

    def with_gradient(loss: Callable[..., Array]) -> Callable[..., Any]:
        return jax.value_and_grad(lambda logits, labels: loss(logits, labels).sum())

    return Case(
        f"CTC, batch {batch}, {steps} steps, {labels} labels, with gradient",
        inputs,
        with_gradient(jaxops.ctc_loss),
        {_XLA: _on_xla(with_gradient(jaxops.ctc_loss)), _STOCK: with_gradient(stock)},
        floor=1.5,
        torch=("benchmarks.sequences_torch:ctc", {}),
        tolerance=2e-3,  # Likewise.
    )


def _short(batch: int, steps: int = 200, length: int = 50) -> Case:
    whole = _recurrent("LSTM", batch, gradient=False)

    def inputs(rng: np.random.Generator) -> list[Any]:
        x, *weights = whole.inputs(rng)
        return [np.tile(np.array([[length], [steps]], np.int32), batch), x[:, :steps], *weights]

    def layer(which: int, lengths: Array, x: Array, *weights: Any) -> Array:
        return jaxops.lstm(x, jaxops.LSTMWeights(*weights), lengths=lengths[which]).hidden

    return Case(
        f"LSTM, batch {batch}, {steps} steps of which {length} count",
        inputs,
        functools.partial(layer, 0),
        {"full lengths": functools.partial(layer, 1)},
        floor=3,
        compared=lambda hidden: hidden[:, :length],
    )


def cases() -> list[Case]:
    """Returns the suite's rows."""
    layers = [
        _recurrent(layer, batch, gradient)
        for gradient in (False, True)
        for layer in ("LSTM", "GRU")
        for batch in (1, 32)
    ]
    paths = [_viterbi(32, 32), _viterbi(8, 128), _viterbi(256, 8)]
    layers += [_recurrent("LSTM", 32, gradient, units=48) for gradient in (False, True)]
    return [*layers, *map(_short, (1, 8, 32)), *paths, _likelihood(32, 32), _ctc()]
