"""Writes the tables of registers and shared memory in docs/: `python -m tests.pallas.resources`.

A table lies between two marker lines in its page. `TABLES` says what each one compiles.
"""

import functools
import importlib.metadata
import math
import pathlib
import re

import jax
import jax.numpy as jnp

import jaxops
from tests.pallas import compiling, slice_cases

DOCS = pathlib.Path(__file__).parents[2] / "docs"
_MARKED = re.compile(r"(<!-- resources: start -->\n).*?(<!-- resources: end -->)", re.DOTALL)
_COUNTED = ("HGMMA", "HMMA", "UTMALDG", "LDGSTS", "LD.E.128")


def _training_step(query, key, value):
    attend = functools.partial(jaxops.dot_product_attention, is_causal=True)
    out, pull = jax.vjp(attend, query, key, value)
    return pull(out)


def _decoding_step(query, key, value, position):
    return jaxops.dot_product_attention(query, key, value, is_causal=True, query_offset=position)


def training(size):
    """Returns causal attention's forward and backward pass, then its arguments."""
    return _training_step, *[jax.ShapeDtypeStruct((4, 4096, 16, size), jnp.bfloat16)] * 3


def decoding(size, length=32768):
    """Returns one token's attention to a cache, then its arguments."""
    query = jax.ShapeDtypeStruct((8, 1, 32, size), jnp.bfloat16)
    cache = jax.ShapeDtypeStruct((8, length, 8, size), jnp.bfloat16)
    return _decoding_step, query, cache, cache, jax.ShapeDtypeStruct((8,), jnp.int32)


def _paged_step(query, pool, table, lengths, starts, scale):
    scales = {} if scale is None else {"key_scale": scale, "value_scale": scale}
    return jaxops.paged_attention(query, pool, pool, table, lengths, query_starts=starts, **scales)


def paged(size, stored=jnp.bfloat16, tokens=None):
    """Returns attention to a pool, for decoding or else for packed `tokens`, then its arguments."""
    shaped = jax.ShapeDtypeStruct
    return (
        _paged_step,
        shaped((*((32, 1) if tokens is None else [tokens]), 32, size), jnp.bfloat16),
        shaped((8192, 16, 8, size), stored),
        shaped((32, 512), jnp.int32),
        shaped((32,), jnp.int32),
        None if tokens is None else shaped((33,), jnp.int32),
        None if stored == jnp.bfloat16 else shaped((8192, 16, 8), jnp.float32),
    )


def _t5_bias(table, score, b, h, q, k):
    far = 8 + (jnp.log(abs(k - q).clip(8) / 8) / math.log(16) * 8).astype(jnp.int32)
    return score + table[16 * (k > q) + jnp.where(abs(k - q) < 8, abs(k - q), far.clip(max=15)), h]


FLEX = {
    "ALiBi": lambda _: {"score_mod": lambda s, b, h, q, k: s - 0.5 ** (h + 1) * (q - k)},
    "T5": lambda table: {"score_mod": functools.partial(_t5_bias, table)},
    "tanh and a mask": lambda _: {
        "score_mod": lambda s, b, h, q, k: 30 * jnp.tanh(s / 30),
        "mask_mod": lambda b, h, q, k: (q - k < 256) | (k < 64),
    },
}


def _flex_step(name, query, key, value, table):
    attend = functools.partial(jaxops.flex_attention, **FLEX[name](table), is_causal=True)
    out, pull = jax.vjp(attend, query, key, value)
    return pull(out)


def flex(name, size):
    """Does the same as `training`, with the functions of a name in `FLEX`."""
    table = jax.ShapeDtypeStruct((32, 16), jnp.float32)
    return functools.partial(_flex_step, name), *training(size)[1:], table


def _loss_step(logits, labels):
    return jax.value_and_grad(lambda x: jaxops.cross_entropy(x, labels).mean())(logits)


def loss(classes):
    """Returns a cross-entropy with its gradient, then its arguments."""
    shaped = jax.ShapeDtypeStruct
    return _loss_step, shaped((8192, classes), jnp.bfloat16), shaped((8192,), jnp.int32)


def _reduction_rows():
    yield from slice_cases.resource_rows()
    yield "H100", "bfloat16 [8192, 49152], axis 1", *loss(49152)
    totals, x = functools.partial(jaxops.cumulative_sum, axis=1), jnp.zeros((4096, 4096), "f")
    yield "H100", "float32 [4096, 4096], axis 1", totals, x


def _attention_rows():
    for gpu in compiling.GPUS:
        for size in (64, 128, 256) if gpu in ("H100", "A100") else (128,):
            yield gpu, f"head size {size}", *training(size)
            yield gpu, f"head size {size}", *decoding(size)
        yield gpu, "head size 128", *paged(128)
        yield gpu, "the same, int8", *paged(128, jnp.int8)
        for name in FLEX if gpu == "H100" else ():
            yield gpu, f"head size 128, {name}", *flex(name, 128)


# By page: a function that yields (GPU, label, the function to compile, *its arguments).
TABLES = {"kernels.md": _attention_rows, "reduction-kernels.md": _reduction_rows}


def table(rows):
    lines = [
        "| GPU | call | kernel | registers | spilled, B | shared memory, KiB | instructions |",
        "|---|---|---|--:|--:|--:|---|",
    ]
    for gpu, label, *call in rows:
        for kernel in compiling.compile_for(gpu, *call):
            counts = kernel.instructions
            cells = [gpu, label, f"`{kernel.name}`", kernel.registers, kernel.spilled_bytes]
            cells += [f"{kernel.shared_memory / 1024:.0f}", ", ".join(filter(counts.get, _COUNTED))]
            lines.append(f"| {' | '.join(map(str, cells))} |")
    ptxas = importlib.metadata.version("nvidia-cuda-nvcc")
    return "\n".join([*lines, "", f"Compiled by jax {jax.__version__} and ptxas {ptxas}.", ""])


def main(pages):
    for name in pages or TABLES:
        page, text = DOCS / name, table(TABLES[name]())
        page.write_text(_MARKED.sub(rf"\1{text}\2", page.read_text()))
    compiling.stop_workers()


if __name__ == "__main__":
    import sys

    # By name, so that the workers can import the functions.
    importlib.import_module("tests.pallas.resources").main(sys.argv[1:])
