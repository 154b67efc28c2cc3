"""Attention in tiles, with memory linear in the lengths, skipping keys that are out of range.

A CPU loops over a few heads at a time, in tiles that fit its cache. Any other device, and a
program that the compiler splits by itself, takes large tiles over all heads and sequences.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core.backends import Passes
from jaxops.numerics.attention_gradients import sink_gradient, stored_gradients
from jaxops.xla.attention import fused, online, plan, quantized
from jaxops.xla.attention.gradients import gradients
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.sums import closed_over_arrays, zero_gradients


def unsupported_reason(problem: Problem) -> str | None:
    """Returns why the call cannot be tiled, or None."""
    empty = any(0 in x.shape for x in (problem.query, problem.key, problem.value))
    return "an axis is empty" if empty else None


def forward(problem: Problem) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, which may be zeros if nothing reads it."""
    problem = quantized.with_true_values(problem)
    if problem.is_tuned and (tiles := plan.fused_forward_plan(problem)) is not None:
        return fused.forward(problem, tiles), jnp.zeros(problem.query.shape[:-1], problem.dtype)
    return online.forward(problem, plan.online_plan(problem))


def backward(stored: Problem, outputs: Any, cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of each wanted operand."""
    problem, (d_out, d_lse) = quantized.with_true_values(stored), cotangents
    d_out = jnp.zeros_like(outputs[0]) if d_out is None else d_out
    cotangents = (d_out.astype(problem.query.dtype), d_lse)
    zeros = zero_gradients(problem)
    if plan.has_short_rows(problem):
        sums = fused.gradients(problem, plan.fused_backward_plan(problem), cotangents, zeros)
    else:
        sums = gradients(problem, plan.online_plan(problem), outputs, cotangents, zeros)
    results = stored_gradients(vars(stored), sums._asdict())
    if "sinks" in problem.wanted:
        results["sinks"] = sink_gradient(problem.sinks, problem.heads_first, outputs, cotangents)
    arrays = closed_over_arrays(problem)
    results |= {n: x for n, x in zip(arrays, sums.closed_over, strict=True) if x is not None}
    operands = vars(stored) | arrays
    return {name: results[name].astype(operands[name].dtype) for name in stored.wanted}


def differentiable_forward(problem: Problem) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp in a form that JAX can differentiate."""
    problem = dataclasses.replace(quantized.with_true_values(problem), gated=True)
    return online.forward(
        problem, plan.wide_plan(problem, plan.DIFFERENTIABLE_LOGITS), differentiable=True
    )


PASSES = Passes(
    Problem, forward, backward, unsupported_reason, differentiable_forward=differentiable_forward
)
