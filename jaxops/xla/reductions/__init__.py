"""The reductions for which XLA:CPU's own lowering is far from the speed of memory."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxops.core import extremes
from jaxops.core.arguments import accumulation_dtype
from jaxops.core.moments import count, masked
from jaxops.xla.reductions import folding, positions, squares

# Below this many elements a call costs more than its reduction, and the formula compiles faster.
_MIN_SIZE = 2**12
# XLA sums these at full speed as long as there is no mask. Others it first copies to a wider type.
_SUMMED_WELL = ("bfloat16", "float32", "float64", "complex64", "complex128")
_SPREADS = ("variance", "deviation")
_PRODUCTS = ("prod", "prod_no_zeros")


def improves_on_formula(
    x: Array,
    where: Array | None,
    *,
    combine: str,
    axes: tuple[int, ...],
    with_index: bool,
    propagate_nan: bool,
    **_: Any,
) -> bool:
    """Tells whether `forward` is the faster way on a CPU."""
    length = math.prod(x.shape[a] for a in axes)
    if x.size < _MIN_SIZE or not 1 < length < 2**31:
        return False
    if combine in ("sum", "mean"):
        return where is not None or x.dtype.name not in _SUMMED_WELL
    if combine in _SPREADS:
        return where is None
    if combine in ("min", "max") and not with_index and where is None and propagate_nan:
        # XLA is at its best along rows of float32 that are too short to fold well.
        along_rows = folding.along_short_rows(x, axes)
        return not (along_rows and x.dtype == jnp.float32 and extremes.XLA_KEEPS_NAN)
    return combine != "norm"


def forward(
    x: Array,
    where: Array | None,
    *,
    formula: Callable[..., tuple[Array, ...]],
    on_cpu: bool,
    **options: Any,
) -> tuple[Array, ...]:
    """Returns (values,) or (values, indices). Other devices get `formula`, or a plain search."""
    combine, dtype, propagate_nan = (options[k] for k in ("combine", "dtype", "propagate_nan"))
    plain_search = options["with_index"] and where is None and propagate_nan
    if not on_cpu and not plain_search:
        return formula(x, where, **options)
    shape = [n for a, n in enumerate(x.shape) if a not in options["axes"]]
    x, where, axes = folding.merge_axes(x, where, options["axes"])
    found: list[Array] = []
    if plain_search and not (on_cpu and positions.folds_well(x.shape, axes)):
        values, *found = positions.by_search(x, combine, axes)
    elif options["with_index"]:
        values, *found = positions.by_folding(x, where, combine, axes, propagate_nan)
    elif combine == "norm2":
        values = squares.norm(x, where, axes, accumulation_dtype(x.dtype, dtype))
    elif combine in _SPREADS:
        values = squares.spread(x, axes, combine == "deviation", accumulation_dtype(x.dtype, dtype))
    else:
        values = fold_values(x, where, combine, axes, propagate_nan, dtype)
    indices = [i.reshape(shape).astype(options["index_dtype"]) for i in found]
    return extremes.from_ranked(values.reshape(shape), dtype, combine), *indices


def fold_values(
    x: Array,
    where: Array | None,
    combine: str,
    axes: tuple[int, ...],
    propagate_nan: bool,
    dtype: Any,
) -> Array:
    """Returns a reduction without indices, keeping the axes, in the type that it accumulates in."""
    wide = accumulation_dtype(x.dtype, dtype) if jnp.issubdtype(dtype, jnp.inexact) else dtype
    step: Callable[[Array, Array], Array] = jnp.multiply if combine in _PRODUCTS else jnp.add
    identity = 1 if combine in _PRODUCTS else 0
    if combine in extremes.PICKS_LARGEST:
        wide = extremes.ranked(jnp.zeros((), wide), combine).dtype
        identity = extremes.identity(combine, wide)

        def step(a: Array, b: Array) -> Array:
            # Fewer instructions than `maximum`, which orders the signs of zero too.
            return jnp.where(positions.holds(combine, a, b), a, b)

    def read(part: folding.Part) -> Array:
        elements = part.take(x)
        mask = extremes.taking_part(elements, part.take_mask(where), propagate_nan)
        terms = extremes.ranked(elements, "absmax" if combine == "norm1" else combine).astype(wide)
        if combine == "prod_no_zeros":
            terms = masked(terms, terms != 0, 1)
        elif combine == "norm0":
            terms = jnp.abs(jnp.sign(terms))
        return masked(terms, mask, identity)

    total = folding.fold(step, x, axes, identity, read)
    return total / count(x.astype(wide), where, axes) if combine == "mean" else total
