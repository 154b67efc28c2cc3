"""The expert ops as a loop of matmuls over blocks of sorted rows.

A step takes one block, and one expert's weight. The compiler could not split that over experts, so
where it shards the program by itself, a step takes the next block of every expert instead.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops.core.backends import Passes
from jaxops.core.sharding import vary_like
from jaxops.numerics.groups import dequantize
from jaxops.numerics.routing import Routes, matrix, route, stacked
from jaxops.xla import narrow

# The range of rows per block. Fewer rows still pay for reading the weight, and more gain nothing.
_FEWEST_ROWS, _MOST_ROWS = 8, 512


class Product(NamedTuple):
    """The operands and options of `reference.experts.product`, and their target."""

    numbers: Array
    weight: Array
    x: Array
    experts: Array
    inputs_first: bool
    operand_dtype: Any
    dtype: Any
    on_cpu: bool
    partitioned: bool
    scale: Array | None = None
    offset: Array | None = None
    packing: tuple[int, int] | None = None


class Outer(NamedTuple):
    """The operands and options of `reference.experts.outer`, and their target."""

    numbers: Array
    weight: Array
    left: Array
    right: Array
    experts: Array
    dtype: Any
    on_cpu: bool
    partitioned: bool


class _Steps(NamedTuple):
    """A loop's number of steps, and the blocks of each.

    Attributes:
        at: gives a step's first expert, and the places `[G, rows]` of the rows of G experts from
            that one on. Padding is past the last place.
    """

    length: Any
    at: Callable[[Array], tuple[Any, Array]]


def _steps(routes: Routes, call: Product | Outer) -> _Steps:
    rows, experts = len(routes.order), len(routes.counts) - 1
    # A block has at most the mean number of rows, so padding at most doubles the work.
    height = min(max(1 << max(rows // experts, 1).bit_length() - 1, _FEWEST_ROWS), _MOST_ROWS, rows)

    def places(first: Array, count: Array) -> Array:
        row = jnp.arange(height, dtype=jnp.int32)
        return jnp.where(row < count[:, None], first[:, None] + row, rows)

    if call.partitioned:
        starts, counts = routes.starts[:-1], routes.counts[:-1]
        rounds = (counts.max() + height - 1) // height
        return _Steps(rounds, lambda i: (0, places(starts + i * height, counts - i * height)))
    expert, first, count = routes.blocks(height, experts)
    # On other devices, a loop with a dynamic trip count synchronizes with the host at each step.
    length = (count > 0).sum(dtype=jnp.int32) if call.on_cpu else len(count)
    return _Steps(length, lambda i: (expert[i], places(first[i, None], count[i, None])))


def _take(x: Array, places: Array, fill: Any) -> Array:
    return x.at[places].get(mode="fill", fill_value=fill)


def _reader(x: Array, on_cpu: bool) -> tuple[Array, Callable[[Array], Array]]:
    """Returns an array to cut the pieces of `x` from, and the function that restores one."""
    if on_cpu and narrow.is_converted_whole(x.dtype):
        return narrow.as_integers(x)
    return x, lambda piece: piece


def _rows_reader(routes: Routes, x: Array, dtype: Any, on_cpu: bool) -> Callable[[Array], Array]:
    (rows, restore), sources = _reader(matrix(x), on_cpu), routes.sources(x)
    return lambda places: restore(_take(rows, _take(sources, places, len(rows)), 0)).astype(dtype)


def _product(call: Product) -> tuple[Array]:
    leading, stored = stacked(call.weight, call.scale, call.offset)
    routes = route(call.numbers, call.experts, leading)
    steps, rows = _steps(routes, call), len(routes.order)
    # A CPU's matmul is fastest in the accumulator's dtype.
    dtype = call.dtype if call.on_cpu else call.operand_dtype
    read = _rows_reader(routes, call.x.astype(call.operand_dtype), dtype, call.on_cpu)
    readers = [_reader(a, call.on_cpu) for a in stored if a is not None]

    def step(i: Array, y: Array) -> Array:
        expert, places = steps.at(i)
        pieces: Any = [f(lax.dynamic_slice_in_dim(a, expert, len(places))) for a, f in readers]
        w, (scale, offset) = pieces[0], (*pieces[1:], None, None)[:2]
        w = dequantize(w, scale, offset, *call.packing, dtype) if call.packing else w.astype(dtype)
        form = "gri,gio->gro" if call.inputs_first else "gri,goi->gro"
        block = jnp.einsum(form, read(places), w, preferred_element_type=call.dtype)
        return y.at[_take(routes.order, places, rows)].set(block, mode="drop")

    columns = call.packing[1] if call.packing else call.weight.shape[-1]
    y = jnp.zeros((rows, columns if call.inputs_first else call.weight.shape[-2]), call.dtype)
    y = lax.fori_loop(0, steps.length, step, vary_like(y, call.x))
    return (y.reshape(*routes.shape, -1),)


def _outer(call: Outer) -> tuple[Array]:
    routes = route(call.numbers, call.experts, call.numbers.shape)
    steps, shape = _steps(routes, call), call.weight.shape[-2:]
    same = call.left.dtype == call.right.dtype and not call.on_cpu
    dtype = call.left.dtype if same else call.dtype
    left, right = (_rows_reader(routes, x, dtype, call.on_cpu) for x in (call.left, call.right))

    def step(i: Array, sums: Array) -> Array:
        expert, places = steps.at(i)
        new = jnp.einsum(
            "gra,grb->gab", left(places), right(places), preferred_element_type=call.dtype
        )
        new += lax.dynamic_slice_in_dim(sums, expert, len(places))
        return lax.dynamic_update_slice_in_dim(sums, new, expert, 0)

    sums = vary_like(jnp.zeros(call.numbers.shape + shape, call.dtype), call.left)
    if call.partitioned:  # Still zeros, but now the compiler splits them as it does the weight.
        sums = jnp.where(call.numbers[..., None, None] < 0, call.weight.astype(call.dtype), sums)
    sums = lax.fori_loop(0, steps.length, step, sums.reshape(-1, *shape))
    return (sums.astype(call.weight.dtype).reshape(call.numbers.shape + shape),)


def _unsupported_reason(call: Product | Outer) -> str | None:
    return "an axis is empty" if 0 in (*call.weight.shape, *call.experts.shape) else None


# With a known number of steps and no casts to bits, JAX can differentiate these loops.
PRODUCT = Passes(Product, _product, None, _unsupported_reason, differentiable_forward=_product)
OUTER = Passes(Outer, _outer, None, _unsupported_reason, differentiable_forward=_outer)
