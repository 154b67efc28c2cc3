"""Small calls that reach every kernel, and their comparison with the reference.

A GPU kernel's `Call.families` names the probes that must pass before it serves a default call.
"""

import functools
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.core.backends import Implementation
from jaxops.core.explain import Choice
from jaxops.core.tracing import with_current_settings

# The largest error allowed, as a share of the result's largest magnitude.
_TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}

Results = Sequence[np.ndarray[Any, Any]]


class Probe(NamedTuple):
    """A function of random arrays, which also takes `implementation`."""

    label: str
    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    dtype: str
    gradients: bool = True


def families() -> Mapping[str, Callable[[], Iterator[Probe]]]:
    """Returns each family's probes. Most sizes end within a tile."""
    return {
        "attention": _attention,
        "biased attention": _biased_attention,
        "attention dropout": _attention_dropout,
        "wide attention": _wide_attention,
        "flex attention": _flex_attention,
        "paged attention": _paged_attention,
        "8-bit paged attention": _narrow_pages,
        "reduction": _reductions,
        "softmax": _softmax,
        "cumulative sum": _cumulative_sum,
        "cross-entropy": _cross_entropy,
        "normalization": _normalization,
    }


def _attend(label: str, queries: int, keys: int, size: int, dtype: str, **options: Any) -> Probe:
    function = functools.partial(jaxops.dot_product_attention, **options)
    shapes = [(2, queries, 4, size), *[(2, keys, 2, size)] * 2]
    decoding = "query_offset" in options
    return Probe(f"attention, {label}", function, shapes, dtype, gradients=not decoding)


def _pattern(*shape: int) -> np.ndarray[Any, Any]:
    return np.cos(np.arange(np.prod(shape), dtype=np.float32)).reshape(shape)


def _attention() -> Iterator[Probe]:
    # An H100 takes `wgmma` for the first and the third, and `mma` for the second.
    yield _attend("causal", 1100, 1100, 128, "bfloat16", is_causal=True)
    yield _attend("window", 397, 397, 64, "float16", local_window_size=(100, 7))
    padded = {"key_value_seq_lengths": [530, 77], "logits_soft_cap": 5.0, "sinks": _pattern(4)}
    yield _attend("padded", 300, 530, 64, "float16", **padded, return_residual=True)
    position = {"is_causal": True, "query_offset": [1429, 200]}
    yield _attend("decoding", 1, 1500, 128, "bfloat16", **position)
    yield _attend("a prompt's chunk", 70, 1500, 64, "bfloat16", **position)
    yield _attend("window", 600, 600, 40, "float32", local_window_size=(100, 7))
    yield _attend("decoding", 1, 1500, 40, "float32", **position)


def _biased_attention() -> Iterator[Probe]:
    yield _attend("bias", 300, 330, 64, "bfloat16", bias=_pattern(4, 300, 330))
    yield _attend("mask", 300, 330, 128, "float16", mask=_pattern(300, 330) > -0.5)


def _attention_dropout() -> Iterator[Probe]:
    key = jax.random.key(0)
    yield _attend("dropout", 256, 384, 64, "float16", dropout_rate=0.2, dropout_key=key)


def _wide_attention() -> Iterator[Probe]:
    yield _attend("head size 256", 384, 384, 256, "float16", is_causal=True)


def _flex_attention() -> Iterator[Probe]:
    def flex(label: str, size: int, dtype: str, **options: Any) -> Probe:
        function = functools.partial(jaxops.flex_attention, **options)
        shapes = [(2, 400, 4, size), *[(2, 400, 2, size)] * 2]
        return Probe(f"flex attention, {label}", function, shapes, dtype)

    def relative(score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return score + jnp.asarray(table)[h, jnp.clip(k - q + 16, 0, 32)]

    def window_and_start(b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k <= q) & ((q - k < 70) | (k < 20))

    table = _pattern(4, 33)
    yield flex("a table", 64, "float16", score_mod=relative, is_causal=True)
    squashed = {"score_mod": lambda score, *_: 3 * jnp.tanh(score), "mask_mod": window_and_start}
    yield flex("both functions", 128, "bfloat16", **squashed)


def _paged(
    label: str, rows: tuple[int, ...], dtype: str, stored: str | None = None, **options: Any
) -> Probe:
    table, lengths = (np.arange(120) * 7 % 120).reshape(3, 40), np.array([630, 77, 300])

    def attend(query: jax.Array, keys: Any, values: Any, **keywords: Any) -> Any:
        if stored is not None:  # With no barrier, XLA may skip the rounding in the reference.
            pools = jax.lax.optimization_barrier(
                [jaxops.quantize(x, stored) for x in (keys, values)]
            )
            (keys, keywords["key_scale"]), (values, keywords["value_scale"]) = pools
        return jaxops.paged_attention(query, keys, values, table, lengths, **options | keywords)

    shapes = [(*rows, 4, 128), *[(120, 16, 2, 128)] * 2]
    return Probe(f"paged attention, {label}", attend, shapes, dtype, gradients=False)


def _paged_attention() -> Iterator[Probe]:
    yield _paged("decoding", (3, 1), "bfloat16")
    yield _paged("packed", (80,), "float16", query_starts=[0, 1, 71, 74])


def _narrow_pages() -> Iterator[Probe]:
    yield _paged("int8", (3, 1), "float16", "int8")
    yield _paged("float8", (3, 20), "bfloat16", "float8_e4m3fn")


def _along(name: str, shape: tuple[int, ...], axis: int, dtype: str) -> Probe:
    function = functools.partial(getattr(jaxops, name), axis=axis)
    return Probe(f"{name} over axis {axis} of {list(shape)}", function, [shape], dtype)


def _reductions() -> Iterator[Probe]:
    yield _along("sum", (520, 1000), 1, "float32")
    yield _along("vector_norm", (1000, 520), 0, "bfloat16")
    yield _along("max_with_index", (520, 1000), 1, "float32")
    yield _along("min_with_index", (300_001,), 0, "float32")


def _softmax() -> Iterator[Probe]:
    yield _along("logsumexp", (70, 3000), 1, "float32")
    yield _along("softmax", (70, 3000), 1, "float16")
    yield _along("log_softmax", (2, 9002), 1, "float32")
    yield _along("softmax", (70_001,), 0, "float32")


def _cumulative_sum() -> Iterator[Probe]:
    yield _along("cumulative_sum", (601, 1300), 1, "float32")
    yield _along("cumulative_sum", (40, 1001), 1, "bfloat16")


def _cross_entropy() -> Iterator[Probe]:
    def loss(shape: tuple[int, int], dtype: str, **options: Any) -> Probe:
        labels = np.where(np.arange(shape[0]) % 5, np.arange(shape[0]) * 977 % shape[1], -100)
        function = functools.partial(jaxops.cross_entropy, labels=labels, **options)
        return Probe(f"cross_entropy of {list(shape)}", function, [shape], dtype)

    yield loss((20, 50257), "bfloat16")
    yield loss((300, 1003), "float32", label_smoothing=0.1, z_loss=0.01, logits_soft_cap=3.0)


def _normalization() -> Iterator[Probe]:
    yield Probe("layer_norm", jaxops.layer_norm, [(70, 768), (768,), (768,)], "float32")
    yield Probe("rms_norm", jaxops.rms_norm, [(70, 4096), (4096,)], "bfloat16")


def choice(probe: Probe, first: Implementation | None = None) -> Choice:
    """Returns what the probe gets, with `first` as the first choice."""
    shapes = (jax.ShapeDtypeStruct(shape, probe.dtype) for shape in probe.shapes)
    with jaxops.use_implementation(first):
        return jaxops.explain(probe.function, *shapes)[-1]


def takes(name: Implementation, probe: Probe) -> bool:
    """Tells whether a back end accepts the probe."""
    try:
        return choice(probe, name).implementation == name
    except Exception:  # It accepted, and its kernel does not trace. `compare` will say so.
        return True


def program(probe: Probe, implementation: Implementation) -> Callable[..., Any]:
    """Returns a function that gives the results, and any gradients of the first."""
    function = functools.partial(probe.function, implementation=implementation)

    def loss(*arrays: jax.Array) -> jax.Array:
        first = jax.tree.leaves(function(*arrays))[0]
        return jnp.vdot(first.astype(jnp.float32), jnp.cos(jnp.arange(first.size)))

    def both(*arrays: jax.Array) -> Any:
        return function(*arrays), jax.grad(loss, tuple(range(len(arrays))))(*arrays)

    return both if probe.gradients else function


def results(probe: Probe, implementation: Implementation) -> Results:
    """Runs the probe's `program` on the default device."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(jnp.dtype(probe.dtype)) for shape in probe.shapes]
    # By default a GPU rounds the operands of a float32 matmul to 10 bits.
    with jax.default_matmul_precision("highest"), jaxops.use_implementation("xla"):
        found = jax.jit(with_current_settings(program(probe, implementation)))(*arrays)
    return [np.asarray(y).astype(np.float64) for y in jax.tree.leaves(found)]


def compare(
    probe: Probe, name: Implementation, expected: Callable[[], Results]
) -> tuple[bool, str]:
    """Returns whether a back end agrees with the reference, and the error in words."""
    try:
        pairs = zip(expected(), results(probe, name), strict=True)
        error = np.max([np.abs(a - b).max() / (np.abs(a).max() or 1) for a, b in pairs])
    except Exception as raised:  # Whatever goes wrong is the probe's finding.
        return False, textwrap.shorten(f"{type(raised).__name__}: {raised}", 300)
    return bool(error <= _TOLERANCE[probe.dtype]), f"error {error:.1e}"


def first_failure(family: str) -> str | None:
    """Runs those of a family's probes that the GPU kernels take, until one fails."""
    for probe in families()[family]():
        if takes("pallas", probe):
            right, error = compare(probe, "pallas", functools.partial(results, probe, "reference"))
            if not right:
                return f"{probe.label}, {probe.dtype}: {error}"
    return None


def try_out(family: str, device: Any) -> str | None:
    """Runs `first_failure` on a device, from the middle of a user's call."""
    outcome: list[str | None] = ["they raised an error"]

    def run() -> None:
        # The user's settings for the whole process are not meant for these calls.
        with (
            jax.default_device(device),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
            jax.enable_x64(False),
            jax.transfer_guard("allow"),
        ):
            outcome[0] = first_failure(family)

    # A new thread has none of the caller's traces, meshes and contexts.
    thread = threading.Thread(target=run, name="jaxops probes", daemon=True)
    thread.start()
    thread.join()
    return outcome[0]
