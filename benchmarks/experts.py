"""The expert ops beside `lax.ragged_dot`, and beside one dense matmul of as many operations."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.harness import Case

_EXPERTS, _INPUTS, _OUTPUTS = _SHAPE = 32, 1024, 512


def _gradients(function: Callable[..., Any], x: Any, weight: Any, sizes: Any, *rest: Any) -> Any:
    return jax.grad(lambda *xs: jnp.square(function(*xs, sizes, *rest)).sum(), (0, 1))(x, weight)


def _ragged(rows: int, floor: float | None, gradient: bool = False) -> Case:
    def inputs(rng: np.random.Generator) -> list[Any]:
        x, weight = (rng.standard_normal(s, np.float32) for s in [(rows, _INPUTS), _SHAPE])
        ids = rng.choice(_EXPERTS, rows, replace=rows > _EXPERTS)
        return [x, weight, np.bincount(ids, minlength=_EXPERTS).astype(np.int32), weight[0]]

    def form(function: Callable[..., Any]) -> Callable[..., Any]:
        function = functools.partial(_gradients, function) if gradient else function
        return lambda x, weight, sizes, _: function(x, weight, sizes)

    def dense(x: Any, _: Any, sizes: Any, matrix: Any) -> Any:
        return _gradients(lambda x, w, _: x @ w, x, matrix, sizes) if gradient else x @ matrix

    xla = functools.partial(jaxops.ragged_dot, implementation="xla")
    return Case(
        f"`ragged_dot`, {rows:,} rows on {list(_SHAPE)}" + ", with its gradient" * gradient,
        inputs,
        form(jaxops.ragged_dot),
        {"lax.ragged_dot": form(lax.ragged_dot), '"xla"': form(xla)},
        floor,
        yardsticks={"one dense matmul": dense} if rows > _EXPERTS else {},
        flops=(6 if gradient else 2) * rows * _INPUTS * _OUTPUTS,
    )


def _routed(tokens: int, dtype: Any) -> Case:
    """Each token has 8 experts. The peer sorts its rows, and has the weight in its best form."""

    def inputs(rng: np.random.Generator) -> list[Any]:
        weight: Any = rng.standard_normal((_EXPERTS, _OUTPUTS, _INPUTS), np.float32)
        quantized = dtype == jnp.int4
        weight = jaxops.quantize_weight(weight, dtype) if quantized else weight.astype(dtype)
        dense = np.asarray(weight.dequantize() if quantized else weight, np.float32)
        ids = rng.random((tokens, _EXPERTS)).argsort()[:, :8].astype(np.int32)
        return [rng.standard_normal((tokens, _INPUTS), np.float32), weight, ids, dense.mT.copy()]

    def ours(x: Any, weight: Any, ids: Any, _: Any, **options: Any) -> Any:
        return jaxops.expert_linear(x[:, None], weight, ids, **options)

    def stock(x: Any, _: Any, ids: Any, dense: Any) -> Any:
        order, sizes = ids.ravel().argsort(), jnp.bincount(ids.ravel(), length=_EXPERTS)
        return lax.ragged_dot(x[order // 8], dense, sizes)[order.argsort()].reshape(tokens, 8, -1)

    return Case(
        f"`expert_linear`, {tokens} token{'s' * (tokens > 1)}, {jnp.dtype(dtype).name} weights",
        inputs,
        ours,
        {"lax.ragged_dot": stock, '"xla"': functools.partial(ours, implementation="xla")},
        flops=16 * tokens * _INPUTS * _OUTPUTS,
    )


def cases() -> Iterator[Case]:
    """Yields the rows. The target for 2,048 rows is also 0.8 of the dense matmul's speed."""
    yield _ragged(8, 10)
    yield _ragged(2048, 4)
    yield _ragged(2048, None, gradient=True)
    for tokens in (1, 256):
        yield _routed(tokens, jnp.bfloat16)
        yield _routed(tokens, jnp.int4)
