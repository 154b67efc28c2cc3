"""Runs an Equinox model's attention layers on jaxops. Importing it does not import Equinox."""

import functools
import importlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxops.core.arguments import is_concrete
from jaxops.ops.attention.dot_product import dot_product_attention

__all__ = ["replace_attention"]

T = TypeVar("T")


def replace_attention(model: T) -> T:
    """Returns the model with each `equinox.nn.MultiheadAttention` running on jaxops' attention.

    The new layers have the same weights, arguments and results, and a checkpoint of either model
    loads into the other. Dropout draws another mask from the same key.

    Args:
        model: any pytree. It is not changed.

    Example:
        >>> import equinox
        >>> layer = equinox.nn.MultiheadAttention(2, 8, key=jax.random.key(0))
        >>> x = jnp.ones((5, 8))
        >>> jaxops.equinox.replace_attention(layer)(x, x, x).shape
        (5, 8)
    """
    original: Any = _original()

    def replaced(node: Any) -> Any:
        if not isinstance(node, original) or isinstance(node, _layer_class(original)):
            return node
        base: Any = type(node)
        layer = object.__new__(_layer_class(base))
        for name, value in vars(node).items():
            object.__setattr__(layer, name, replace_attention(value))
        return layer

    return jax.tree.map(replaced, model, is_leaf=lambda node: isinstance(node, original))


def _original() -> Any:
    return importlib.import_module("equinox").nn.MultiheadAttention


@functools.cache
def _layer_class(base: Any) -> Any:
    """A user's subclass keeps its own methods, and its `super().__call__` comes here."""
    if base is _original():
        return type(base)(
            "MultiheadAttention", (base,), {"__call__": _call, "__module__": __name__}
        )
    return type(base)(base.__name__, (base, _layer_class(_original())), {"__module__": __name__})


def __getattr__(name: str) -> Any:
    """Lets pickle find the class."""
    if name != "MultiheadAttention":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _layer_class(_original())


def _call(
    self: Any,
    query: Array,
    key_: Array,
    value: Array,
    mask: Array | None = None,
    *,
    key: Array | None = None,
    inference: bool | None = None,
    deterministic: bool | None = None,
    process_heads: Any = None,
) -> Array:
    inference = next(x for x in (deterministic, inference, self.dropout.inference) if x is not None)
    rate = 0.0 if inference else self.dropout.p
    if not is_concrete(rate):
        raise ValueError(
            "the dropout rate must be known when tracing; use equinox.filter_jit, which keeps it so"
        )
    layers = self.query_proj, self.key_proj, self.value_proj
    heads = [
        jax.vmap(layer)(x).reshape(len(x), self.num_heads, -1)
        for layer, x in zip(layers, (query, key_, value), strict=True)
    ]
    q, k, v = heads if process_heads is None else process_heads(*heads)
    mask = None if mask is None else jnp.asarray(mask, bool)
    dtype = jnp.result_type(q, k, v)
    out = dot_product_attention(
        q.astype(dtype), k, v, mask=mask, dropout_rate=float(rate), dropout_key=key
    )
    assert isinstance(out, Array)
    if mask is not None:  # In Equinox a query that sees no key gets the mean of the values.
        sees = jnp.atleast_2d(mask.any(-1)).T[..., None]
        out = jnp.where(sees, out, v.mean(0).astype(dtype))
    return jax.vmap(self.output_proj)(out.reshape(len(out), -1))
