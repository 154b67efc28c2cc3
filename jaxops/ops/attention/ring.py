"""Attention over a time axis that is sharded across devices."""

import functools
import inspect
from collections.abc import Hashable, Sequence
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxops.core.arguments import accumulation_dtype, as_floating, static_flag
from jaxops.core.autodiff import differentiable
from jaxops.core.backends import Implementation
from jaxops.core.foreign import accepts_foreign
from jaxops.core.sharding import vary_like
from jaxops.core.tracing import compiled, with_current_settings
from jaxops.numerics import dropout
from jaxops.ops.attention.canonical import (
    CHECKPOINT_NAMES,
    AttentionResult,
    Operands,
    attend,
    make_operands,
)
from jaxops.ops.attention.dot_product import dot_product_attention
from jaxops.ops.attention.key_range import Limits
from jaxops.ops.attention.validation import Arrays, Options, read_arguments, read_sizes
from jaxops.reference.attention.merge import merge

# An output, at least float32, and its log-sum-exp, over some of the keys.
_Partial = tuple[Array, Array]
# The scales of a quantized cache, which would have to rotate with the keys.
_UNTRAVELLED = {"key_scale", "value_scale"}


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[False] = False,
    **options: Any,
) -> Array: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: Literal[True],
    **options: Any,
) -> AttentionResult: ...


@overload
def ring_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    axis_name: Hashable,
    return_residual: bool,
    **options: Any,
) -> Array | AttentionResult: ...


@accepts_foreign
def ring_attention(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, *, axis_name: Hashable, **options: Any
) -> Array | AttentionResult:
    """Computes `dot_product_attention` inside `shard_map`, with the time axis sharded in order.

    Keys and values rotate around the devices, and each device attends to one shard at a time.
    Memory per device is therefore inversely proportional to the number of devices, in the backward
    pass too.

    Args:
        query: this device's queries, `[..., T / devices, N, H]`.
        key: this device's keys, `[..., S / devices, K, H]`.
        value: this device's values, `[..., S / devices, K, Hv]`.
        axis_name: the mesh axis over which time is sharded.
        **options: any option of `dot_product_attention` except `key_scale` and `value_scale`.
            Lengths and positions are global. Arrays with a query axis (`segment_ids`, `key_start`,
            `key_end`, `bias`, `mask`) are sharded like the queries; the last axis of `bias` and
            `mask` spans all S keys.

    Returns:
        What `dot_product_attention` returns for this device's queries.

    Example:
        >>> mesh = jax.make_mesh((1,), ("time",), (jax.sharding.AxisType.Auto,))
        >>> @jax.shard_map(mesh=mesh, in_specs=jax.P("time"), out_specs=jax.P("time"))
        ... def attend(x):
        ...     return jaxops.ring_attention(x, x, x, axis_name="time", is_causal=True)
        >>> attend(jnp.ones((8, 2, 4))).shape
        (8, 2, 4)
    """
    known = inspect.signature(dot_product_attention).parameters.keys() - _UNTRAVELLED
    if unknown := sorted(set(options) - known):
        raise TypeError(f"ring_attention has no option {unknown[0]!r}; see dot_product_attention")
    implementation = options.pop("implementation", None)
    residual = static_flag(options.pop("return_residual", False), "return_residual")
    try:
        devices = lax.axis_size(axis_name)
    except NameError:
        raise ValueError(
            f"axis_name={axis_name!r} is not an axis of an enclosing shard_map; call "
            "ring_attention inside jax.shard_map, or use dot_product_attention on one device"
        ) from None
    q, k, v = as_floating(query, "query"), as_floating(key, "key"), as_floating(value, "value")
    sizes = read_sizes(q, k, v, options.get("heads_first", False))
    sizes = sizes._replace(keys=sizes.keys * devices, ring=axis_name)
    arrays, static = read_arguments(q, k, v, sizes, **options)
    return _ring_attention(arrays, options=static, residual=residual, implementation=implementation)


@compiled
def _ring_attention(
    arrays: Arrays, *, options: Options, residual: bool, implementation: Implementation | None
) -> Array | AttentionResult:
    operands, ring = make_operands(arrays, options), _Ring(options, implementation)
    forward, backward = with_current_settings(ring.forward), with_current_settings(ring.backward)
    sinkless = vary_like(operands._replace(sinks=None), lax.axis_index(ring.axis))
    out, lse = differentiable(forward, backward, forward, CHECKPOINT_NAMES)(*sinkless)
    if operands.sinks is not None:
        sinks = jnp.expand_dims(operands.sinks, -1 if options.heads_first else -2)
        out, lse = _merge((out, lse), (jnp.zeros_like(out), jnp.broadcast_to(sinks, lse.shape)))
    out = out.astype(arrays.query.dtype)
    return AttentionResult(out, lse) if residual else out


class _Ring:
    """The forward and backward passes. At step i, device d holds the keys of device d - i."""

    def __init__(self, options: Options, implementation: Implementation | None) -> None:
        self.options, self.implementation, self.axis = options, implementation, options.sizes.ring
        self.devices = lax.axis_size(self.axis)
        self.shard = options.sizes.keys // self.devices
        self.steps = self.devices
        before, after = options.window
        aligned = options.offset == 0 and options.sizes.queries == self.shard > 0
        if aligned and before is not None and after == 0:
            # A causal window reaches back only a limited number of shards.
            self.steps = min(self.devices, 1 - (-before // self.shard))

    def forward(self, *arrays: Any) -> _Partial:
        operands = Operands(*arrays)

        def step(i: Array, state: Any) -> Any:
            held, so_far = state
            return self._pass_on(held), _merge(so_far, self._attend(operands, held, i))

        dtype = accumulation_dtype(*(x.dtype for x in operands[:3]))
        rows = operands.query.shape[:-1]
        nothing = (
            jnp.zeros((*rows, operands.value.shape[-1]), dtype),
            jnp.full(rows, -jnp.inf, dtype),
        )
        state = (operands.key, operands.value), vary_like(nothing, operands.query)
        return lax.fori_loop(0, self.steps, step, state)[1]

    def backward(
        self, arrays: Any, outputs: Sequence[Array], cotangents: Any, wanted: tuple[bool, ...]
    ) -> list[Array]:
        """Recomputes each step. JAX would keep every shard of keys that passed through."""
        operands, (out, lse) = Operands(*arrays), outputs
        d_out, d_lse = (
            jnp.zeros_like(y) if c is None else c for y, c in zip(outputs, cotangents, strict=True)
        )
        names = [name for name, flag in zip(Operands._fields, wanted, strict=True) if flag]

        def step(i: Array, state: Any) -> Any:
            held, sums = state
            now = operands._replace(key=held[0], value=held[1])

            def attend_now(moving: dict[str, Array]) -> _Partial:
                moved = now._replace(**moving)
                return self._attend(moved, (moved.key, moved.value), i)

            (part, part_lse), pull = jax.vjp(attend_now, {n: getattr(now, n) for n in names})
            share = _share(part_lse, lse)
            d_part_lse = share * (((part - out) * d_out).sum(-1) + d_lse)
            (gradients,) = pull(
                (_only(share[..., None], share[..., None] * d_out), _only(share, d_part_lse))
            )
            sums = jax.tree.map(jnp.add, sums, gradients)
            # The gradients of keys and values travel with them.
            return self._pass_on(held), sums | self._pass_on(_travelling(sums))

        zeros = {n: jnp.zeros_like(getattr(operands, n), lse.dtype) for n in names}
        _, sums = lax.fori_loop(0, self.steps, step, ((operands.key, operands.value), zeros))
        if self.steps < self.devices:
            sums |= self._pass_on(_travelling(sums), -self.steps)
        return [sums[n].astype(getattr(operands, n).dtype) for n in names]

    def _pass_on(self, tree: Any, places: int = 1) -> Any:
        pairs = [(i, (i + places) % self.devices) for i in range(self.devices)]
        return jax.tree.map(functools.partial(lax.ppermute, axis_name=self.axis, perm=pairs), tree)

    def _attend(self, operands: Operands, held: tuple[Array, Array], step: Array) -> _Partial:
        """Attends to the current shard of keys, with global positions made relative to it."""
        first = ((lax.axis_index(self.axis) - step) % self.devices * self.shard).astype(jnp.int32)
        start, end = (jnp.clip(x - first, 0, self.shard) for x in operands[3:5])
        start, end = (jnp.where(start < end, x, 0) for x in (start, end))
        bias, mask = (
            x
            if x is None or x.shape[-1] <= 1
            else lax.dynamic_slice_in_dim(x, first, self.shard, -1)
            for x in (operands.bias, operands.mask)
        )
        sizes, seeds = self.options.sizes, operands.dropout_seeds
        if seeds is not None:
            seeds = dropout.shift_seeds(seeds, sizes.first_query(), first)
        return attend(
            Operands(
                operands.query, *held, start, end, bias, mask, None, seeds, operands.traced_scale
            ),
            self.options._replace(sizes=sizes._replace(keys=self.shard, ring=None)),
            Limits(key_start=start, key_end=end),
            needs_residual=True,
            implementation=self.implementation,
            unrounded=True,
        )


def _travelling(gradients: dict[str, Array]) -> dict[str, Array]:
    return {name: g for name, g in gradients.items() if name in ("key", "value")}


def _only(share: Array, x: Array) -> Array:
    """Zeroes `x` for queries with no key in this shard. Padding may have NaN cotangents."""
    return jnp.where(share == 0, 0, x)


def _share(lse: Array, total: Array) -> Array:
    """Returns the fraction of the softmax's mass on a subset of keys, or 0 if it has none."""
    return jnp.exp(lse - jnp.where(total == -jnp.inf, 0, total))


def _merge(a: _Partial, b: _Partial) -> _Partial:
    return merge(*zip(a, b, strict=True))
