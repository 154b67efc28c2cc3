"""The logarithm of the sum over all paths, its gradient, and the marginals."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxops.core.backends import Passes
from jaxops.llvm.arrays import Arrays, as_one_batch
from jaxops.llvm.codegen.launch import launch
from jaxops.llvm.crf import tags, walks
from jaxops.llvm.crf.tags import Call, padded

_BY_STEP = {"arrived": 1}
# The tables of more tags outgrow a core's cache, and each sequence would read them in each step.
_MOST_TAGS = 160


def _slower_reason(call: Call) -> str | None:
    many = len(call.transitions) > _MOST_TAGS
    return "for so many tags, one matmul over the batch is faster" if many else None


def _tables(call: Call) -> Arrays:
    """`factors` are the transitions' exponentials, over the largest into each tag."""
    tops = call.transitions.max(0)
    shift = jnp.where(jnp.isfinite(tops), tops, 0)
    factors = jnp.exp(call.transitions - shift)
    scores = {"into": call.transitions.T, "start": call.start, "end": call.end}
    scores["tops"] = jnp.where(tops == -jnp.inf, tops, shift)
    return {name: padded(call.cpu, x) for name, x in scores.items()} | {
        "factors": padded(call.cpu, factors, 0),
        "factors into": padded(call.cpu, factors.T, 0),
    }


def _floats(*shape: int) -> Any:
    return ShapeDtypeStruct(shape, jnp.float32)


def _forward(call: Call) -> list[Array]:
    def run(batched: Arrays, shared: Arrays) -> Arrays:
        batch, steps, count = batched["emissions"].shape
        results = {"shifts": _floats(batch, steps), "rest": _floats(batch)}
        if call.saving:
            results["arrived"] = _floats(steps, batch, count)
        time = 2 * tags.nanoseconds(call.cpu, batched["emissions"])
        return launch(
            "crf", walks.forward, call.cpu, batched | shared, results, tasks=batch, nanoseconds=time
        )

    batched = {"emissions": call.emissions, "valid": call.valid}
    found = as_one_batch(run, batched, _tables(call), _BY_STEP)
    return [found[name] for name in ("shifts", "rest", "arrived")[: 2 + call.saving]]


def _way_back(call: Call, arrived: Array, d_rest: Array | None) -> Arrays:
    batch, steps, count = call.emissions.shape
    # Each task sums its own gradient of the transitions. Together they are about as large as the
    # input.
    rows = 1 if d_rest is None else min(-(-count // steps), batch)

    def run(batched: Arrays, shared: Arrays) -> Arrays:
        total = len(batched["valid"])  # Of all examples, under `vmap`.
        results, tasks = (
            {"d_emissions": _floats(total, steps, count)},
            total // batch * -(-batch // rows),
        )
        if d_rest is not None:
            results |= dict.fromkeys(("d_start", "d_end"), _floats(total, count))
            results["d_into"] = jnp.zeros((tasks, count, count), jnp.float32)
        time = 3 * tags.nanoseconds(call.cpu, batched["emissions"])
        return launch(
            "crf_backward",
            walks.backward,
            call.cpu,
            batched | shared,
            results,
            tasks=tasks,
            nanoseconds=time,
            rows=rows,
            batch=batch,
        )

    batched = {
        "emissions": call.emissions,
        "valid": call.valid,
        "arrived": arrived,
        "d_rest": d_rest,
    }
    return as_one_batch(run, batched, _tables(call), _BY_STEP)


def _backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    _, rest, arrived = outputs
    found = _way_back(
        call, arrived, jnp.zeros_like(rest) if cotangents[1] is None else cotangents[1]
    )
    sums = {name: found[f"d_{name}"].sum(0) for name in ("start", "end", "into")}
    return sums | {"emissions": found["d_emissions"], "transitions": sums["into"].T}


def _marginals(call: Call) -> tuple[Array]:
    return (_way_back(call, _forward(call._replace(saving=True))[2], None)["d_emissions"],)


SUMMED_PATHS = Passes(Call, _forward, _backward, tags.unsupported_reason, _slower_reason)
MARGINALS = Passes(Call, _marginals, None, tags.unsupported_reason, _slower_reason)
