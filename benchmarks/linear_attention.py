"""`linear_attention` beside a scan over the steps, and transformers' chunked forms."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.harness import Case, torch_process


def _ours(q: Any, k: Any, v: Any, g: Any, beta: Any = None, **options: Any) -> Any:
    return jaxops.linear_attention(q, k, v, log_decay=g, beta=beta, **options).output


def _scan(q: Any, k: Any, v: Any, g: Any, beta: Any = None) -> Any:
    def step(state: Any, inputs: Any) -> tuple[Any, Any]:
        q, k, v, g, beta = inputs
        state *= jnp.exp(g).reshape(*v.shape[:2], -1, 1)
        if beta is not None:
            v = beta[..., None] * (v - (k[..., None, :] @ state)[..., 0, :])
        state += k[..., None] * v[..., None, :]
        return state, (q[..., None, :] @ state)[..., 0, :]

    state = jnp.zeros((len(v), v.shape[2], k.shape[-1], v.shape[-1]))
    inputs = jax.tree.map(lambda x: x.swapaxes(0, 1), (q * k.shape[-1] ** -0.5, k, v, g, beta))
    return lax.scan(step, state, inputs)[1].swapaxes(0, 1)


def _gradients(function: Callable[..., Any], *arrays: Any) -> Any:
    return jax.grad(lambda *xs: jnp.square(function(*xs)).sum(), range(len(arrays)))(*arrays)


def _case(model: str, steps: int, gradient: bool, floor: float | None) -> Case:
    """Mamba-2's heads share one query and key."""
    key_shape = 1, steps, 1 if model == "Mamba-2" else 16, 128
    shape = (1, steps, 32, 64) if model == "Mamba-2" else key_shape

    def inputs(rng: np.random.Generator) -> list[Any]:
        q, k, v = (rng.standard_normal(s, np.float32) for s in (key_shape, key_shape, shape))
        g = rng.uniform(-0.25, -0.02, shape if model == "KDA" else shape[:-1]).astype(np.float32)
        beta = [] if model == "Mamba-2" else [rng.random(shape[:-1], np.float32)]
        return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, g, *beta]

    forms = _ours, _scan, functools.partial(_ours, implementation="xla")
    ours, scan, xla = (functools.partial(_gradients, f) if gradient else f for f in forms)
    return Case(
        f"{model} {list(shape)}" + ", with its gradient" * gradient,
        inputs,
        ours,
        {"lax.scan": scan, '"xla"': xla},
        floor,
        torch=("benchmarks.linear_attention_torch:chunked", {"model": model, "gradient": gradient}),
    )


def cases() -> Iterator[Case]:
    """Yields the rows. The scan's gradient keeps every state, so the later ones are shorter."""
    with torch_process("transformers") as process:
        has_peer = process is not None
    for model, steps, floor in [
        ("delta rule", 1024, 4.5),
        ("KDA", 256, None),
        ("Mamba-2", 256, None),
    ]:
        for gradient in (False, True):
            case = _case(model, steps, gradient, floor)
            yield case if has_peer else dataclasses.replace(case, torch=None)


def notes() -> Iterator[str]:
    """Yields the temporaries of a long sequence's gradient."""
    x, gate = (jax.ShapeDtypeStruct((1, 8192, 8, 128)[:rank], jnp.float32) for rank in (4, 3))
    forms: dict[str, Any] = {
        "jaxops": _ours,
        '"xla"': functools.partial(_ours, implementation="xla"),
    }
    yield f"Temporaries of the delta rule's gradient at {list(x.shape)}; the limit is 700 MiB:\n"
    for name, function in (forms | {"lax.scan": _scan}).items():
        program = jax.jit(functools.partial(_gradients, function)).lower(x, x, x, gate, gate)
        memory: Any = program.compile().memory_analysis()
        yield f"- {name}: {memory.temp_size_in_bytes / 2**20:,.0f} MiB"
