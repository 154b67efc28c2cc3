"""A call's score and mask functions: their operands, and their effect on a tile of logits."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import registers, tracing
from pallas_kernels.attention.engine import Index, Ref
from pallas_kernels.attention.registers import COLUMNS
from pallas_kernels.attention.tracing import TILE_AXES, Value


class Closures(NamedTuple):
    """The operands. `Problem` in `jaxops.xla` defines them; the arrays are flat here."""

    indices: Sequence[Any]
    mask: Sequence[Any]
    bias: Sequence[Any]
    score: Sequence[Any]


class Functions(NamedTuple):
    """Each is None, or a `jaxops.numerics.mods.Mod`."""

    mask: Any
    bias: Any
    score: Any
    block_size: int

    def unsupported_reason(self) -> str | None:
        """Returns why the kernels cannot run them, or None."""
        for kind, jaxpr in self._jaxprs():
            if reason := tracing.unsupported_reason(jaxpr):
                return f"{'mask_mod' if kind == 'mask' else 'score_mod'} {reason}"
        return None

    def unsupported_slope(self) -> str | None:
        """Returns why the backward kernels cannot run them, or None."""
        reason = self.score and tracing.unsupported_reason(_with_slope(self.score))
        return reason and f"the derivative of score_mod {reason}"

    @property
    def need_exact_math(self) -> bool:
        return any(tracing.needs_exact_math(jaxpr) for _, jaxpr in self._jaxprs())

    def _jaxprs(self) -> list[tuple[str, Any]]:
        mods = {"mask": self.mask, "bias": self.bias, "score": self.score}
        return [(kind, mod.jaxpr) for kind, mod in mods.items() if mod]


def _with_slope(mod: Any) -> Any:
    """Returns the jaxpr of the score function and its derivative, with the same constants."""
    jaxpr, count = mod.jaxpr, len(mod.jaxpr.constvars)

    def both(*xs: Array) -> Any:
        return jax.value_and_grad(lambda score: mod(xs[:count], score, *xs[count + 1 :]))(xs[count])

    shapes = (
        jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in jaxpr.constvars + jaxpr.invars
    )
    traced = jax.make_jaxpr(both)(*shapes).jaxpr
    inputs = [*traced.constvars, *traced.invars]
    scalars = len(jaxpr.invars)
    return jaxpr.of(traced)._replace(constvars=inputs[:-scalars], invars=inputs[-scalars:])


class Pairs(NamedTuple):
    """One tile's pairs, in a sequence and head to which `refs` are already cut."""

    functions: Functions
    refs: Closures
    first_query: Index
    first_key: Index
    keys_along: int
    shape: tuple[int, ...]

    def biases(self) -> list[Array]:
        """Returns the function that is a bias, if there is one."""
        return self._run(self.functions.bias.jaxpr, self.refs.bias) if self.functions.bias else []

    def scored(self, logits: Array, slope: Any, with_slope: bool) -> tuple[Array, Any]:
        """Applies any score function, and multiplies the `slope` by its derivative."""
        if (mod := self.functions.score) is None:
            return logits, slope
        jaxpr = _with_slope(mod) if with_slope else mod.jaxpr
        new, *own = self._run(jaxpr, self.refs.score, lambda: Value(logits, TILE_AXES))
        # -inf is a pair that was hidden. NaN stands for a value that is not finite, and must show.
        new = jnp.where(logits > -jnp.inf, new, logits)
        return new, slope if not own else own[0] if slope is None else own[0] * slope

    def masked(self, logits: Array, partial: Array | None) -> Array:
        """Applies any mask function, unless the tile is known not to be `partial`."""
        if (mod := self.functions.mask) is None:
            return logits

        def hide(logits: Array) -> Array:
            return jnp.where(self._run(mod.jaxpr, self.refs.mask)[0], logits, -jnp.inf)

        return hide(logits) if partial is None else lax.cond(partial, hide, lambda x: x, logits)

    def _run(self, jaxpr: Any, arrays: Sequence[Ref], *score: Any) -> list[Array]:
        batch, head, offset = self.refs.indices

        def positions(first: Index, axis: int) -> Value:
            return Value(registers.positions(self.shape[axis], axis) + first, (axis,))

        arguments = (
            lambda: Value(batch[...]),
            lambda: Value(head[...]),
            lambda: positions(self.first_query + offset[...], COLUMNS - self.keys_along),
            functools.partial(positions, self.first_key, self.keys_along),
        )
        return tracing.run(jaxpr, arrays, [*score, *arguments], self.shape)


def finite(x: Array) -> Array:
    """Tells of each vector, as `[..., 1]`, whether all of it is finite."""
    return jnp.isfinite(x).all(-1, keepdims=True)
