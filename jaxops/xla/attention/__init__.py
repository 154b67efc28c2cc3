"""Attention in tiles, with memory linear in the lengths, skipping keys that are out of range.

A CPU loops over a few heads at a time, in tiles that fit its cache. Any other device takes large
tiles over all heads and sequences.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.xla.attention import fused, online, plan
from jaxops.xla.attention.gradients import gradients, sink_gradient
from jaxops.xla.attention.problem import Problem
from jaxops.xla.attention.sums import zero_gradients


def forward(*operands: Any, on_cpu: bool, **options: Any) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp, which without `return_residual` may be zeros."""
    problem = Problem(*operands, **options)
    if on_cpu and (tiles := plan.fused_forward_plan(problem)) is not None:
        return fused.forward(problem, tiles), jnp.zeros(problem.query.shape[:-1], problem.dtype)
    return online.forward(problem, _plan(problem, on_cpu))


def needs_residual(*operands: Any, **options: Any) -> bool:
    """Tells whether `backward` reads the log-sum-exp."""
    return not plan.has_short_rows(Problem(*operands, **options))


def backward(
    operands: Any,
    outputs: Any,
    cotangents: Any,
    *,
    wanted: tuple[bool, ...],
    on_cpu: bool,
    **options: Any,
) -> tuple[Array | None, ...]:
    """Returns the gradient of each wanted operand."""
    problem = Problem(*operands, **options)
    d_out, d_lse = cotangents
    cotangents = (jnp.zeros_like(outputs[0]) if d_out is None else d_out, d_lse)
    query, key, value, _, _, bias, _, sinks, _ = wanted
    zeros = zero_gradients(problem, (query, key, value, bias))
    if plan.has_short_rows(problem):
        d = fused.gradients(problem, plan.fused_backward_plan(problem, on_cpu), cotangents, zeros)
    else:
        d = gradients(problem, _plan(problem, on_cpu), outputs, cotangents, zeros)
    d_sinks = sink_gradient(problem, outputs, cotangents) if sinks else None
    results = (d.query, d.key, d.value, None, None, d.bias, None, d_sinks, None)
    return tuple(
        g if g is None else g.astype(x.dtype) for g, x in zip(results, operands, strict=True)
    )


def twin(*operands: Any, **options: Any) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp in a form that JAX can differentiate."""
    problem = Problem(*operands, **options)
    return online.forward(problem, plan.wide_plan(problem, plan.TWIN_LOGITS), differentiable=True)


def _plan(problem: Problem, on_cpu: bool) -> plan.Plan:
    return plan.cpu_plan(problem) if on_cpu else plan.wide_plan(problem)
