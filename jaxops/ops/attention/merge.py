"""Combines the results of attention over disjoint sets of keys."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxops.core.arguments import accumulation_dtype, as_floating
from jaxops.core.backends import Implementation
from jaxops.core.dispatch import run
from jaxops.core.foreign import accepts_foreign
from jaxops.core.op import Layout, Op
from jaxops.core.tracing import compiled
from jaxops.ops.attention.canonical import AttentionResult
from jaxops.reference.attention import merge as reference


def _layout(outputs: tuple[Array, ...]) -> Layout:
    labels = tuple(f"axis{i}" for i in range(outputs[0].ndim))
    operands = {f"outputs.{i}": labels for i in range(len(outputs))}
    operands |= {f"residuals.{i}": labels[:-1] for i in range(len(outputs))}
    return operands, (labels, labels[:-1])


_OP = Op(reference.merge, _layout)


@accepts_foreign
def merge_attention(
    *results: tuple[ArrayLike, ArrayLike], implementation: Implementation | None = None
) -> AttentionResult:
    """Combines attention results for the same queries over disjoint sets of keys.

    A part whose residual is -inf attended to no key, and has no effect. Pass `sinks` to only one
    part.

    Args:
        *results: pairs of an output `[..., Hv]` and its residual `[...]`, as `return_residual`
            gives them.
        implementation: the back end to use; all run the same formula.

    Example:
        One key with the value 10, and three with the mean value 30:

        >>> one, three = (jnp.array([10.0]), jnp.log(1.0)), (jnp.array([30.0]), jnp.log(3.0))
        >>> round(jaxops.merge_attention(one, three).output.item(), 4)
        25.0
    """
    if not results:
        raise ValueError("results must hold at least one pair, got none; pass each part's result")
    pairs = [_read_pair(result, f"results[{i}]") for i, result in enumerate(results)]
    if len(shapes := {out.shape for out, _ in pairs}) > 1:
        raise ValueError(
            f"results must have outputs of one shape, got {sorted(shapes)}; "
            "attend with the same queries in each part"
        )
    return _merge_attention(pairs, implementation=implementation)


def _read_pair(result: Any, name: str) -> tuple[Array, Array]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(
            f"{name} must be a pair (output, residual), got {type(result).__name__}; "
            "attend with return_residual=True"
        )
    out, lse = (as_floating(x, f"{name}[{i}]") for i, x in enumerate(result))
    if out.ndim == 0 or lse.shape != out.shape[:-1]:
        raise ValueError(
            f"{name} must be an output [..., Hv] and a residual [...], got shapes {out.shape} and "
            f"{lse.shape}; pass each pair as its own argument, as attention returned it"
        )
    return out, lse


@compiled
def _merge_attention(
    pairs: Sequence[tuple[Array, Array]], *, implementation: Implementation | None
) -> AttentionResult:
    outputs, residuals = zip(*pairs, strict=True)
    dtype = accumulation_dtype(*(x.dtype for x in outputs + residuals))
    operands = {
        name: tuple(x.astype(dtype) for x in parts)
        for name, parts in (("outputs", outputs), ("residuals", residuals))
    }
    out, lse = run(_OP, "merge_attention", operands, implementation)
    return AttentionResult(out.astype(jnp.result_type(*outputs)), lse)
