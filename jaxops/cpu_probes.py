"""The probes of the ops that have kernels for a CPU alone. `jaxops.probes` has the others."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.ports import paddle
from jaxops.probes import Probe


def families() -> Mapping[str, Callable[[], Iterator[Probe]]]:
    """Returns each family's probes. Most sizes end within a tile."""
    return {
        "linear": _linear,
        "linear attention": _linear_attention,
        "experts": _experts,
        "cache": _cache,
        "recurrent": _recurrent,
        "CRF and CTC": _paths,
        "order": _order,
    }


def _linear() -> Iterator[Probe]:
    def quantized(x: jax.Array, weight: jax.Array, **keywords: Any) -> Any:
        return jaxops.linear(x, jaxops.quantize_weight(weight, "int4", **keywords), **keywords)

    flax = functools.partial(jaxops.linear, inputs_first=True)
    yield Probe("linear", jaxops.linear, [(7, 300), (101, 300)], "bfloat16", gradients=False)
    yield Probe("linear, inputs first", flax, [(1, 300), (300, 101)], "float32", gradients=False)
    yield Probe("linear, int4", quantized, [(5, 160), (101, 160)], "bfloat16")
    loss = functools.partial(jaxops.linear_cross_entropy, labels=np.arange(70) * 977 % 500)
    yield Probe("linear_cross_entropy", loss, [(70, 50), (500, 50)], "float32")


def _linear_attention() -> Iterator[Probe]:
    def delta_rule(q: Any, k: Any, v: Any, gate: Any, beta: Any, **keywords: Any) -> Any:
        gates: Any = {"log_decay": -jnp.square(gate) / 8, "beta": jax.nn.sigmoid(beta)}
        packing: Any = {"lengths": [70, 41], "segment_ids": np.arange(70) // 50}
        return jaxops.linear_attention(q, k / 8, v, **gates, **packing, **keywords)

    def mamba(q: Any, k: Any, v: Any, state: Any, **keywords: Any) -> Any:
        return jaxops.linear_attention(q, k, v, log_decay=-0.25, initial_state=state, **keywords)

    heads = [(2, 70, 1, 20), (2, 70, 1, 20), (2, 70, 2, 44)]
    gates = [(2, 70, 2, 20), (2, 70, 2)]
    yield Probe("linear attention, delta rule", delta_rule, [*heads, *gates], "float32")
    yield Probe("linear attention, a state", mamba, [*heads, (2, 2, 20, 44)], "bfloat16")


def _experts() -> Iterator[Probe]:
    def quantized(x: Any, weight: Any, **keywords: Any) -> Any:
        weight = jaxops.quantize_weight(weight, "int4", implementation="reference")
        return jaxops.expert_linear(x, weight, np.array([5, -1, 0]), **keywords)

    routed = functools.partial(jaxops.expert_linear, experts=np.arange(140).reshape(70, 2) % 5 - 1)
    ragged = functools.partial(jaxops.ragged_dot, group_sizes=np.array([9, 0, 20]))
    yield Probe("expert_linear", routed, [(70, 1, 90), (3, 101, 90)], "bfloat16")
    yield Probe("expert_linear, int4", quantized, [(160,), (6, 101, 160)], "float32")
    yield Probe("ragged_dot", ragged, [(33, 90), (3, 90, 101)], "float32")


def _cache() -> Iterator[Probe]:
    def write(name: str, shapes: Sequence[tuple[int, ...]], places: Any) -> Probe:
        def function(cache: jax.Array, update: jax.Array, **keywords: Any) -> Any:
            stored = cache.astype(jnp.float8_e4m3fn)
            return getattr(jaxops, name)(stored, update, places, **keywords)

        return Probe(f"{name}, float8", function, shapes, "float32", gradients=False)

    yield write("update_cache", [(3, 50, 2, 40), (3, 4, 2, 40)], [0, 46, 7])
    yield write("write_pages", [(9, 16, 2, 40), (4, 2, 40)], [143, -1, 0, 17])


def _recurrent() -> Iterator[Probe]:
    def layer(name: str, kind: Any, gates: int, lengths: list[int], size: int) -> Probe:
        def function(x: jax.Array, *arrays: jax.Array, **keywords: Any) -> Any:
            weights = kind(*(w / size**0.5 for w in arrays))
            return getattr(jaxops, name)(x, weights, lengths=lengths, **keywords)

        shapes = [(len(lengths), 60, 21), (21, gates * size), (size, gates * size), (gates * size,)]
        return Probe(f"{name}, batch {len(lengths)}", function, shapes, "float32")

    yield layer("lstm", jaxops.LSTMWeights, 4, [57], 200)
    yield layer("gru", jaxops.GRUWeights, 3, list(range(60, 0, -4)), 37)


def _paths() -> Iterator[Probe]:
    lengths, labels = [40, 0, 23], np.arange(18) * 5 % 20 + 1
    for name in ("crf_decode", "crf_log_partition", "crf_marginals"):
        function = functools.partial(getattr(jaxops, name), lengths=lengths)
        yield Probe(name, function, [(3, 40, 21), (21, 21)], "float32", name == "crf_log_partition")
    yield Probe("paddle.crfdecoding", _trellis, [(3, 40, 21), (23, 21)], "float32", False)
    for name in ("ctc_loss", "ctc_align"):
        function = functools.partial(getattr(jaxops, name), labels=labels, lengths=[40, 31, 23])
        yield Probe(name, function, [(3, 40, 21)], "float32", name == "ctc_loss")


def _trellis(emission: jax.Array, transition: jax.Array, implementation: Any = None) -> Any:
    """A port takes no `implementation`."""
    with jaxops.use_implementation(implementation) if implementation else contextlib.nullcontext():
        return paddle.crfdecoding(emission, transition)


def _order() -> Iterator[Probe]:
    def probe(name: str, shape: tuple[int, ...], dtype: str, **options: Any) -> Probe:
        function = functools.partial(getattr(jaxops, name), **options)
        return Probe(f"{name} of {list(shape)}", function, [shape], dtype, gradients=False)

    def kept(logits: jax.Array, **keywords: Any) -> Any:
        return jaxops.filter_logits(logits, top_k=300, top_p=0.7, **keywords) > -jnp.inf

    ids = np.arange(500) * 7 % 23 - 1
    yield probe("sort", (5, 1500), "bfloat16")
    yield probe("argsort", (5, 300), "float32", descending=True)
    yield probe("top_k", (5, 3001), "float32", k=20)
    yield probe("segment_reduce", (500, 37), "float32", segment_ids=ids, op="avg", num_segments=20)
    yield Probe("filter_logits", kept, [(5, 3001)], "float32", gradients=False)
