"""`linear` on many weights, so that each is read from memory, as in a model."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.harness import Case

_COUNT, _SHAPE = 48, (1536, 576)


def _on(which: int, layer: Callable[..., Any]) -> Callable[..., Any]:
    """Each contender has its own list of weights."""
    return lambda x, *weights: [layer(x, weight) for weight in weights[which]]


def _case(rows: int, dtype: str, floor: float | None = None, against: str = "x @ kernel") -> Case:
    """With "inputs_first" in `dtype`, jaxops gets the kernel of stock JAX."""
    dtype, _, layout = dtype.partition(", ")
    quantized = dtype.startswith("int")

    def inputs(rng: np.random.Generator) -> list[Any]:
        weights: list[Any] = [rng.standard_normal(_SHAPE, np.float32) for _ in range(_COUNT)]
        if quantized:
            weights = [jaxops.quantize_weight(weight, dtype) for weight in weights]
            dense = [np.asarray(weight.dequantize()) for weight in weights]
        else:
            dense = weights = [weight.astype(jnp.dtype(dtype)) for weight in weights]
        kernels = [np.ascontiguousarray(weight.T) for weight in dense]
        x = rng.standard_normal((rows, _SHAPE[1]), np.float32)
        return [x, kernels if layout else weights, kernels, dense if quantized else []]

    ours = functools.partial(jaxops.linear, inputs_first=bool(layout))
    peers = {
        "x @ kernel": _on(1, jnp.matmul),
        "xla": _on(0, functools.partial(ours, implementation="xla")),
    }
    if quantized:
        peers["float32 weights"] = _on(2, jaxops.linear)
    return Case(
        ", ".join(filter(None, [f"{rows} row{'s' * (rows > 1)}", dtype, layout])),
        inputs,
        _on(0, ours),
        {against: peers[against]} | peers,
        floor,
        flops=2 * rows * _COUNT * _SHAPE[0] * _SHAPE[1],
    )


def cases() -> Iterator[Case]:
    """Yields the rows. `x` is float32 in all, and a kernel is a weight that was transposed once."""
    yield _case(1, "float32", 1)
    yield _case(1, "float32, inputs_first", 1)
    yield _case(1, "bfloat16", 1.5)
    yield _case(1, "int8", 2.2, "float32 weights")
    yield _case(1, "int4", 3.5, "float32 weights")
    yield _case(4, "bfloat16", 2, "xla")
    yield _case(16, "bfloat16", 1.3, "xla")
    yield _case(16, "int4")
    yield _case(256, "float32", 0.9)
    yield _case(256, "bfloat16", 1)
    yield _case(256, "int8", 1)
    yield _case(256, "int4", 1)


def notes() -> Iterator[str]:
    yield f"Each call multiplies by {_COUNT} weights of {list(_SHAPE)}."
