"""The statistics of a linear layer's logits, a tile of tokens by a chunk of classes at a time.

Tokens that are not ignored are moved to the front, and the loops over tiles stop after them. The
chunks are the outer loop, so that each chunk's gradient is accumulated in cache and written once.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.core.casts import rounded
from jaxops.numerics.entropy import Statistics, Tokens, capped, upstream
from jaxops.numerics.groups import dequantize
from jaxops.xla import tuning
from jaxops.xla.losses.logits import logit_gradient, statistics
from jaxops.xla.passes import largest_in_batch

Carry = TypeVar("Carry")
# On an accelerator each step costs kernel launches and a host sync. A step's logits take 128 MiB.
_ACCELERATOR_TILES, _ACCELERATOR_CHUNK = (2048, 512), 16384
# The number of logits in a step that covers all classes, and the fewest tokens in such a step.
_WHOLE_ROW_LOGITS, _FEWEST_WHOLE_ROWS = 2**22, 128


class Call(NamedTuple):
    """The reference's operands and options, and their target.

    Attributes:
        classes: the global class index of each row of the weight, which may be one device's shard.
        size: the number of classes on all devices.
        scale, offset, bits: those of a `QuantizedWeight`, whose values are `weight`.
    """

    x: Array
    weight: Array
    labels: Array
    classes: Array
    size: int
    smoothed: bool
    dtype: Any
    on_cpu: bool
    partitioned: bool
    wanted: frozenset[str]
    bias: Array | None = None
    soft_cap: float | None = None
    scale: Array | None = None
    offset: Array | None = None
    bits: int | None = None


def unsupported_reason(call: Call) -> str | None:
    """Returns why the call cannot be tiled, or None."""
    return "an axis is empty" if 0 in call.x.shape else None


def slower_reason(call: Call) -> str | None:
    """Returns why the reference is the better choice, or None."""
    few = call.size <= call.x.shape[-1]
    return "the logits are no larger than a packed copy of x" if few else None


class _Tokens(Tokens):
    """The tokens that are not ignored, padded to whole tiles."""

    def __init__(self, call: Call) -> None:
        tiles = tuning.LOSS_TILES if call.on_cpu else _ACCELERATOR_TILES
        self.tiles = [n for n in tiles if n <= call.labels.size] or [call.labels.size]
        super().__init__(call.labels, self.tiles[-1])
        # With a count for each example, `vmap` would copy the weight for each.
        self.count = largest_in_batch(self.count)

    def fold(self, step: Callable[[Array, int, Carry], Carry], carry: Carry) -> Carry:
        """Calls `step` with each tile's first token and length: long tiles, then shorter ones."""
        first, stop = jnp.int32(0), -(-self.count // self.tiles[-1]) * self.tiles[-1]
        for n in self.tiles:
            steps = (stop - first) // n
            body = lambda i, carry, first=first, n=n: step(first + i * n, n, carry)  # noqa: E731
            if n == len(self.order):  # XLA would hoist a single tile's matmuls out of a loop.
                carry = lax.cond(steps > 0, functools.partial(body, 0), lambda x: x, carry)
            else:
                carry = lax.fori_loop(0, steps, body, carry)
            first += steps * n
        return carry


def _over_chunks(call: Call, step: Callable[[Any, int, Carry], Carry], carry: Carry) -> Carry:
    """Calls `step` with each chunk's first class and length."""
    length = _ACCELERATOR_CHUNK
    if call.on_cpu:
        length = min(tuning.for_all_cores(tuning.LOSS_CHUNK), length)
    whole, rest = divmod(len(call.weight), length)
    if whole:
        carry = lax.fori_loop(0, whole, lambda i, carry: step(i * length, length, carry), carry)
    return step(whole * length, rest, carry) if rest else carry


def _cut(tree: Any, first: Any, length: int) -> Any:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, first, length), tree)


def _classes(call: Call, first: Any, length: int) -> tuple[Array, Array | None]:
    """Returns these classes' weights, dequantized, and their bias."""
    weight, scale, offset, bias = _cut(
        (call.weight, call.scale, call.offset, call.bias), first, length
    )
    if call.bits is not None:
        weight = dequantize(weight, scale, offset, call.bits, call.x.shape[-1], call.dtype)
    return weight, bias


def _paste(tree: Any, parts: Any, first: Any) -> Any:
    def paste(x: Array, part: Array) -> Array:
        return lax.dynamic_update_slice_in_dim(x, part.astype(x.dtype), first, 0)

    return jax.tree.map(paste, tree, parts)


def _operand(call: Call, x: Array) -> Array:
    """Casts to the dtype of the matmuls' operands."""
    shared = call.x.dtype
    native = not call.on_cpu or (shared == jnp.bfloat16 and tuning.has_bfloat16())
    if native and shared == call.weight.dtype and shared.itemsize > 1:
        return x.astype(shared)
    return rounded(x.astype(call.dtype), x.dtype)


def _product(call: Call, subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=call.dtype)


def _logits(call: Call, x: Array, weight: Array, bias: Array | None) -> Array:
    z = _product(call, "...i,vi->...v", x, weight)
    return capped(z if bias is None else z + bias.astype(call.dtype), call.soft_cap)


def forward(call: Call) -> Statistics:
    """Returns the statistics."""
    if call.partitioned:
        return differentiable_forward(call)
    tokens = _Tokens(call)
    x, labels = _operand(call, tokens.packed(call.x)), tokens.packed(call.labels, -1)

    def chunk(start: Any, width: int, so_far: Statistics) -> Statistics:
        weight, bias = _classes(call, start, width)
        weight, own = _operand(call, weight), labels - call.classes[start]

        def tile(first: Array, length: int, found: Statistics) -> Statistics:
            z = lax.optimization_barrier(_logits(call, _cut(x, first, length), weight, bias))
            return _paste(found, statistics(z, _cut(own, first, length), call.smoothed), first)

        found = tokens.fold(tile, Statistics(*jnp.zeros((4, len(x)), call.dtype)))
        return _merged(so_far, found, start, width) if call.smoothed else _merged(so_far, found)

    zeros = jnp.zeros(len(x), call.dtype)
    nothing = Statistics(zeros + jnp.finfo(call.dtype).min, zeros - jnp.inf, zeros, zeros)
    return Statistics(*map(tokens.unpacked, _over_chunks(call, chunk, nothing)))


def _merged(a: Statistics, b: Statistics, *sizes: Any) -> Statistics:
    """Joins two parts of each row. The shortfall needs their `sizes`."""
    peak, shortfall = jnp.maximum(a.peak, b.peak), a.shortfall
    if sizes:
        of_a, of_b = (jnp.asarray(n, peak.dtype) / sum(sizes) for n in sizes)
        shortfall = jnp.where(of_a > 0, a.shortfall + (peak - a.peak), 0) * of_a
        shortfall += (b.shortfall + (peak - b.peak)) * of_b
    log_total = jnp.logaddexp(*(part.log_total + (part.peak - peak) for part in (a, b)))
    return Statistics(peak, log_total, a.picked + b.picked, shortfall)


def backward(call: Call, outputs: Sequence[Array], cotangents: Sequence[Any]) -> dict[str, Array]:
    """Returns the gradient of each wanted operand, recomputing each tile's logits."""
    wanted = {name: getattr(call, name) for name in call.wanted}
    if call.partitioned:
        found, pull = jax.vjp(
            lambda wanted: differentiable_forward(call._replace(**wanted)), wanted
        )
        pairs = zip(found, cotangents, strict=True)
        return pull(Statistics(*(jnp.zeros_like(y) if c is None else c for y, c in pairs)))[0]

    tokens, rows = _Tokens(call), upstream(outputs, cotangents, call.size, call.smoothed)
    x, labels = _operand(call, tokens.packed(call.x)), tokens.packed(call.labels, -1)
    peak, rows = tokens.packed(rows.peak, math.inf), jax.tree.map(tokens.packed, rows)
    # A mean over many tokens would leave gradients too small for float16.
    unit = abs(rows.picked).max() + abs(rows.share).max() if x.dtype == jnp.float16 else 1
    unit = jnp.where((unit > 0) & (unit < jnp.inf), unit, 1)
    rows = jax.tree.map(lambda x: x / unit, rows)._replace(peak=peak)

    def chunk(start: Any, width: int, carry: Any) -> Any:
        weight, bias = _classes(call, start, width)
        weight, own = _operand(call, weight), labels - call.classes[start]

        def tile(first: Array, length: int, carry: Any) -> Any:
            (d_x, sums), (inputs, picks, weighed) = carry, _cut((x, own, rows), first, length)
            z = _logits(call, inputs, weight, bias)
            d_z = lax.optimization_barrier(logit_gradient(z, picks, weighed, call.soft_cap))
            narrow = d_z.astype(x.dtype)
            terms = {"weight": _product(call, "tv,ti->vi", narrow, inputs), "bias": d_z.sum(0)}
            if d_x is not None:
                update = _cut(d_x, first, length) + _product(call, "tv,vi->ti", narrow, weight)
                d_x = _paste(d_x, update, first)
            return d_x, {name: total + terms[name] for name, total in sums.items()}

        d_x, by_class = carry
        sums = {name: jnp.zeros((width, *y.shape[1:]), call.dtype) for name, y in by_class.items()}
        d_x, sums = tokens.fold(tile, (d_x, sums))
        return d_x, _paste(by_class, jax.tree.map(lambda y: y * unit, sums), start)

    d_x = jnp.zeros(x.shape, call.dtype) if "x" in wanted else None
    by_class = {name: jnp.zeros_like(y) for name, y in wanted.items() if name != "x"}
    d_x, gradients = _over_chunks(call, chunk, (d_x, by_class))
    if d_x is not None:
        gradients["x"] = tokens.unpacked((d_x * unit).astype(call.x.dtype))
    return gradients


def differentiable_forward(call: Call) -> Statistics:
    """Returns the statistics in a form that JAX can differentiate, and the compiler can shard.

    A step covers all classes, and every nth token of each sequence. No slice then crosses a shard
    boundary, as long as each shard is at least as long as the number of steps.
    """
    weight, stored = call.weight, (call.scale, call.offset, call.bits or 8, call.x.shape[-1])
    weight = dequantize(weight, *stored, call.dtype)  # Its gradient is summed over the steps.

    def whole_rows(x: Array, labels: Array) -> Statistics:
        counts = labels[..., None] >= 0
        z = _logits(call, jnp.where(counts, x, 0).astype(call.dtype), weight, call.bias)
        return statistics(jnp.where(counts, z, 0), labels, call.smoothed)

    if any(map(jax.export.is_symbolic_dim, (*call.labels.shape, len(weight)))):
        return whole_rows(call.x, call.labels)
    rows = max(_WHOLE_ROW_LOGITS // len(weight), _FEWEST_WHOLE_ROWS)
    steps = 2 ** math.ceil(math.log2(max(call.labels.size / rows, 1)))
    if steps == 1:
        return whole_rows(call.x, call.labels)
    axis = max(range(call.labels.ndim), key=lambda a: (call.labels.shape[a], a))
    length = call.labels.shape[axis]
    steps = min(steps, length)

    def dealt(x: Array, fill: int) -> Array:
        widths = [(0, -length % steps * (a == axis)) for a in range(x.ndim)]
        x = jnp.pad(x, widths, constant_values=fill)
        return jnp.moveaxis(
            x.reshape(*x.shape[:axis], -1, steps, *x.shape[axis + 1 :]), axis + 1, 0
        )

    def gathered(y: Array) -> Array:
        y = lax.collapse(jnp.moveaxis(y, 0, axis + 1), axis, axis + 2)
        return lax.slice_in_dim(y, 0, length, axis=axis)

    step = functools.partial(jax.checkpoint, prevent_cse=False)(lambda xs: whole_rows(*xs))
    return jax.tree.map(gathered, lax.map(step, (dealt(call.x, 0), dealt(call.labels, -1))))


PASSES = Passes(Call, forward, backward, unsupported_reason, slower_reason, differentiable_forward)
