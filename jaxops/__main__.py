"""`python -m jaxops info` shows what this machine gets; `check` tests that it is right."""

import argparse
import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.core.backends import Implementation
from jaxops.core.device import default_device
from jaxops.core.explain import format_table

# The largest error allowed, as a share of the result's largest magnitude.
_TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}


class _Probe(NamedTuple):
    label: str
    function: Callable[..., Any]
    shapes: Sequence[tuple[int, ...]]
    dtype: str


def _probes() -> Iterator[_Probe]:
    """Yields calls that reach every kernel, at sizes that end within a tile."""

    def attention(label: str, t: int, s: int, size: int, dtype: str, **options: Any) -> _Probe:
        function = functools.partial(jaxops.dot_product_attention, **options)
        return _Probe(label, function, [(2, t, 4, size), (2, s, 2, size), (2, s, 2, size)], dtype)

    def paged(
        label: str, rows: tuple[int, ...], stored: str | None = None, **options: Any
    ) -> _Probe:
        table, lengths = (np.arange(120) * 7 % 120).reshape(3, 40), np.array([630, 77, 300])

        def attend(query: jax.Array, keys: Any, values: Any, **keywords: Any) -> Any:
            if stored is not None:
                (keys, keywords["key_scale"]), (values, keywords["value_scale"]) = (
                    jaxops.quantize(jax.lax.stop_gradient(x), stored) for x in (keys, values)
                )
            return jaxops.paged_attention(query, keys, values, table, lengths, **options | keywords)

        return _Probe(label, attend, [(*rows, 4, 128), *[(120, 16, 2, 128)] * 2], "bfloat16")

    def flex(label: str, size: int, dtype: str, **options: Any) -> _Probe:
        function = functools.partial(jaxops.flex_attention, **options)
        return _Probe(label, function, [(2, 400, 4, size), *[(2, 400, 2, size)] * 2], dtype)

    def loss(shape: tuple[int, int], dtype: str, **options: Any) -> _Probe:
        labels = np.where(np.arange(shape[0]) % 5, np.arange(shape[0]) * 977 % shape[1], -100)
        function = functools.partial(jaxops.cross_entropy, labels=labels, **options)
        return _Probe(f"cross_entropy of {list(shape)}", function, [shape], dtype)

    def relative(score: Any, b: Any, h: Any, q: Any, k: Any) -> Any:
        return score + jnp.asarray(pattern[:, 0, :33])[h, jnp.clip(k - q + 16, 0, 32)]

    def window_and_start(b: Any, h: Any, q: Any, k: Any) -> Any:
        return (k <= q) & ((q - k < 70) | (k < 20))

    def reduction(name: str, shape: tuple[int, ...], axis: int, dtype: str) -> _Probe:
        function = functools.partial(getattr(jaxops, name), axis=axis)
        return _Probe(f"{name} over axis {axis} of {list(shape)}", function, [shape], dtype)

    yield attention("attention, causal", 700, 700, 128, "bfloat16", is_causal=True)
    yield attention("attention, window", 600, 600, 40, "float32", local_window_size=(100, 7))
    padded = {"key_value_seq_lengths": [530, 77], "logits_soft_cap": 5.0, "return_residual": True}
    yield attention("attention, padded", 300, 530, 64, "float16", **padded)
    position = {"is_causal": True, "query_offset": [1499, 200]}
    yield attention("attention, decoding", 1, 1500, 128, "bfloat16", **position)
    yield attention("attention, window", 1100, 1100, 64, "float16", local_window_size=(100, 7))
    yield attention("attention, 197 tokens", 197, 197, 64, "bfloat16")
    yield attention("attention, head size 256", 300, 300, 256, "float16", is_causal=True)
    pattern = np.cos(np.arange(4 * 300 * 330, dtype=np.float32)).reshape(4, 300, 330)
    yield attention("attention, bias", 300, 330, 64, "bfloat16", bias=pattern)
    yield attention("attention, mask", 300, 330, 128, "float16", mask=pattern[0] > -0.5)
    yield attention("attention, sinks", 300, 330, 64, "float16", sinks=pattern[:, 0, 0])
    dropout = {"dropout_rate": 0.2, "dropout_key": jax.random.key(0)}
    yield attention("attention, dropout", 256, 384, 64, "float16", **dropout)
    yield attention("attention, a prompt's chunk", 70, 1500, 64, "bfloat16", **position)
    yield flex("flex attention, a table", 64, "float16", score_mod=relative, is_causal=True)
    squashed = {"score_mod": lambda score, *_: 3 * jnp.tanh(score), "mask_mod": window_and_start}
    yield flex("flex attention, both functions", 128, "bfloat16", **squashed)
    yield paged("paged attention, decoding", (3, 1))
    yield paged("paged attention, packed", (80,), query_starts=[0, 1, 71, 74])
    yield paged("paged attention, int8", (3, 1), "int8")
    yield paged("paged attention, float8", (3, 20), "float8_e4m3fn")
    yield reduction("sum", (520, 1000), 1, "float32")
    yield reduction("vector_norm", (1000, 520), 0, "bfloat16")
    yield reduction("max_with_index", (520, 1000), 1, "float32")
    yield reduction("min_with_index", (300_001,), 0, "float32")
    yield reduction("logsumexp", (70, 3000), 1, "float32")
    yield reduction("softmax", (70, 3000), 1, "float16")
    yield reduction("log_softmax", (2, 9002), 1, "float32")
    yield reduction("softmax", (70_001,), 0, "float32")
    yield reduction("cumulative_sum", (601, 1300), 1, "float32")
    yield reduction("cumulative_sum", (40, 1001), 1, "bfloat16")
    yield loss((20, 50257), "bfloat16")
    yield loss((300, 1003), "float32", label_smoothing=0.1, z_loss=0.01, logits_soft_cap=3.0)
    yield _Probe("layer_norm", jaxops.layer_norm, [(70, 768), (768,), (768,)], "float32")
    yield _Probe("rms_norm", jaxops.rms_norm, [(70, 4096), (4096,)], "bfloat16")


def _choice(probe: _Probe) -> tuple[str, str]:
    """Returns the implementation that the probe gets, and why not the kernels, if it does not."""
    shapes = (jax.ShapeDtypeStruct(shape, probe.dtype) for shape in probe.shapes)
    choice = jaxops.explain(probe.function, *shapes)[-1]
    return choice.implementation, choice.passed_over.get("pallas", "")


def info() -> int:
    """Prints the versions, the device, and the implementation that each kind of call gets."""
    print("jaxops", jaxops.__version__)
    for package in ("jax", "jaxlib", "numpy"):
        found = [d.version for d in importlib.metadata.distributions(name=package)]
        print(package, found[0] if found else "(not installed)")
    device = default_device()
    capability = getattr(device, "compute_capability", None)
    print(f"Python {platform.python_version()}")
    print(f"device: {device.device_kind}" + f", compute capability {capability}" * bool(capability))
    rows = [(probe.label, probe.dtype, *_choice(probe)) for probe in _probes()]
    print("\n" + format_table([("call", "type", "implementation", "why not pallas"), *rows]))
    return 0


def _results(probe: _Probe, implementation: Implementation) -> list[np.ndarray[Any, Any]]:
    """Returns the probe's results, and the gradients of a weighted sum of the first."""

    def loss(*arrays: jax.Array) -> jax.Array:
        first = jax.tree.leaves(probe.function(*arrays, implementation=implementation))[0]
        return jnp.vdot(first.astype(jnp.float32), jnp.cos(jnp.arange(first.size)))

    def both(*arrays: jax.Array) -> Any:
        gradients = jax.grad(loss, tuple(range(len(arrays))))(*arrays)
        return probe.function(*arrays, implementation=implementation), gradients

    rng = np.random.default_rng(0)
    arrays = [jnp.asarray(rng.standard_normal(shape), probe.dtype) for shape in probe.shapes]
    # By default a GPU rounds the operands of a float32 product to 10 bits.
    with jax.default_matmul_precision("highest"):
        return [np.asarray(y).astype(np.float64) for y in jax.tree.leaves(jax.jit(both)(*arrays))]


def check() -> int:
    """Compares each implementation that this device can run with the reference."""
    passed = True
    for probe in _probes():
        # Printed at once, so that a hang names its kernel.
        print(f"{probe.label}, {probe.dtype}, with gradients", flush=True)
        expected = _results(probe, "reference")
        with jaxops.use_implementation("pallas"):
            names: list[Implementation] = ["xla"] if _choice(probe)[1] else ["pallas", "xla"]
        for name in names:
            print(f"    {name:8}", end="", flush=True)
            pairs = zip(_results(probe, name), expected, strict=True)
            error = np.max([np.abs(a - b).max() / (np.abs(b).max() or 1) for a, b in pairs])
            right = bool(error <= _TOLERANCE[probe.dtype])
            print(f"error {error:.1e}  {'ok' if right else 'MISMATCH'}", flush=True)
            passed &= right
    return int(not passed)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    parser = argparse.ArgumentParser(prog="python -m jaxops", description=__doc__)
    parser.add_argument("command", choices=["info", "check"])
    return {"info": info, "check": check}[parser.parse_args(argv).command]()


if __name__ == "__main__":
    sys.exit(main())
