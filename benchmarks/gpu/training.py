"""Score and mask functions beside a dense array for cuDNN, and the losses beside stock JAX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

import jaxops
from benchmarks.gpu.attention import check, draw
from benchmarks.gpu.timing import print_header, print_row, seconds_per_call

SHAPE, TINY_SHAPE = (2, 4096, 16, 128), (1, 64, 1, 64)
# The tokens, the width and the classes.
LOSS, TINY_LOSS = (8192, 2048, 49152), (4, 16, 300)


def _alibi(score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
    return score - 0.5 ** (h + 1) * abs(q - k)


def _window_and_start(b: Any, h: Any, q: Any, k: Any) -> Any:
    return (k <= q) & ((q - k < 256) | (k < 64))


def _row(
    name: str,
    ours: Callable[..., Array],
    stock: Callable[..., Array],
    arrays: Sequence[Array],
    constant: Array,
    tiny: bool,
) -> None:
    """Both functions take the `constant`, and then the arrays that get a gradient."""

    def step(function: Callable[..., Array], constant: Array, *arrays: Array) -> list[Array]:
        out, pull = jax.vjp(functools.partial(function, constant), *arrays)
        return [out, *pull(jnp.cos(jnp.arange(out.size)).reshape(out.shape).astype(out.dtype))]

    in_xla = jax.jit(functools.partial(step, functools.partial(ours, implementation="xla")))
    steps = [jax.jit(functools.partial(step, f)) for f in (ours, stock)]
    expected = in_xla(constant, *(x.astype(jnp.float32) for x in arrays))
    check(name, steps[0](constant, *arrays), expected)
    times = (seconds_per_call(functools.partial(f, constant, *arrays), tiny) for f in steps)
    print_row([f"{name}, with gradients", *(f"{t * 1e3:.2f}" for t in times)])


def _stock_loss(labels: Array, logits: Array) -> Array:
    logits = logits.astype(jnp.float32)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, labels[:, None], -1)[:, 0]


def run(tiny: bool) -> None:
    """Checks each case against XLA in float32, then times it."""
    print_header("Training on bfloat16, milliseconds", ["case", "jaxops", "stock JAX"])
    shape = TINY_SHAPE if tiny else SHAPE
    kind: Literal["xla", "cudnn"] = "xla" if tiny else "cudnn"
    indices = jnp.indices((1, shape[2], shape[1], shape[1]), sparse=True)

    def stock(dense: Array, q: Array, k: Array, v: Array) -> Array:
        bias, mask = (None, dense) if dense.dtype == bool else (dense, None)
        return jax.nn.dot_product_attention(q, k, v, bias, mask, implementation=kind)

    def flex(_: Array, q: Array, k: Array, v: Array, **options: Any) -> Array:
        return jaxops.flex_attention(q, k, v, **options)

    arrays, bias = draw(*[shape] * 3), _alibi(0, *indices).astype(jnp.bfloat16)
    _row("ALiBi", functools.partial(flex, score_mod=_alibi), stock, arrays, bias, tiny)
    masked = functools.partial(flex, mask_mod=_window_and_start)
    _row("a window and the first keys", masked, stock, arrays, _window_and_start(*indices), tiny)

    tokens, width, classes = TINY_LOSS if tiny else LOSS
    logits, x, weight = draw((tokens, classes), (tokens, width), (classes, width))
    labels = jax.random.randint(jax.random.key(1), (tokens,), 0, classes)
    _row(
        "cross_entropy",
        lambda labels, logits, **options: jaxops.cross_entropy(logits, labels, **options),
        _stock_loss,
        [logits],
        labels,
        tiny,
    )
    _row(
        "linear_cross_entropy",
        lambda labels, x, weight, **options: jaxops.linear_cross_entropy(
            x, weight, labels, **options
        ),
        lambda labels, x, weight: _stock_loss(labels, x @ weight.T),
        [x, weight / width**0.5],
        labels,
        tiny,
    )
