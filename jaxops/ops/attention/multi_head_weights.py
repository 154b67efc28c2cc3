"""The weights of multi-head attention, their loaders and their packed form."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import static_flag
from jaxops.core.serialization import serializable
from jaxops.enums import MultiHeadAttnWeightKind
from jaxops.ops.parameters import (
    as_optional_parameter,
    as_parameter,
    copies_foreign,
    cut,
    positive_size,
    uniform,
)


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MultiHeadAttnWeights:
    """cuDNN's eight kinds of weight for `multi_head_attention`, each optional.

    A pytree whose leaves are the arrays, in the order of `MultiHeadAttnWeightKind`. `weights[kind]`
    reads one by that enum. Without an input projection every head sees the whole input vector;
    without `o_weights` the heads are concatenated. A bias needs its projection.

    Attributes:
        num_heads: N, which is static.
        q_weights: [N, H, query size].
        k_weights: [N, H, key size].
        v_weights: [N, Hv, value size].
        o_weights: [N, output size, Hv].
        q_biases: [N, H].
        k_biases: [N, H].
        v_biases: [N, Hv].
        o_biases: [1, output size].

    Example:
        >>> weights = jaxops.MultiHeadAttnWeights.init(jax.random.key(0), 8, 2)
        >>> weights["CUDNN_MH_ATTN_O_WEIGHTS"].shape, weights.pack().shape
        ((2, 8, 4), (288,))
    """

    num_heads: int = dataclasses.field(metadata={"static": True})
    q_weights: Array | None = None
    k_weights: Array | None = None
    v_weights: Array | None = None
    o_weights: Array | None = None
    q_biases: Array | None = None
    k_biases: Array | None = None
    v_biases: Array | None = None
    o_biases: Array | None = None

    def __getitem__(self, kind: MultiHeadAttnWeightKind | int | str) -> Array | None:
        """Returns the array of this kind, or None if it is absent."""
        return getattr(self, MultiHeadAttnWeightKind.parse(kind).name.lower())

    # Otherwise Python would iterate by calling `__getitem__` with 0, 1, 2 and so on.
    __iter__ = None

    @classmethod
    def init(
        cls,
        key: Array,
        embed_dim: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        out_dim: int | None = None,
        use_bias: bool = True,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Initializes all four projections from the Glorot uniform distribution, and biases to 0.

        Args:
            key: a PRNG key.
            embed_dim: the size of a query.
            num_heads: N.
            head_dim: H and Hv; `embed_dim / num_heads` by default.
            key_dim: the size of a key before its projection; `embed_dim` by default.
            value_dim: the size of a value before its projection; `embed_dim` by default.
            out_dim: the size of the output; `embed_dim` by default.
            use_bias: whether there are biases.
            dtype: a floating-point dtype.
        """
        size, n = positive_size(embed_dim, "embed_dim"), positive_size(num_heads, "num_heads")
        use_bias = static_flag(use_bias, "use_bias")
        head = _head_size(size, n) if head_dim is None else positive_size(head_dim, "head_dim")
        given = {"key_dim": key_dim, "value_dim": value_dim, "out_dim": out_dim}
        k, v, out = (size if x is None else positive_size(x, name) for name, x in given.items())
        shapes = [(n, head, size), (n, head, k), (n, head, v), (n, out, head)]
        arrays = uniform(
            key, shapes, dtype, embed_dim=size, num_heads=n, head_dim=head_dim, **given
        )
        drawn = zip(arrays, (size, k, v, out), strict=True)
        matrices = [x * math.sqrt(6 / (outer + n * head)) for x, outer in drawn]
        biases = [jnp.zeros(shape, dtype) for shape in [(n, head)] * 3 + [(1, out)] if use_bias]
        return cls(n, *matrices, *biases)

    @classmethod
    def from_torch(cls, state_dict: Mapping[str, Any], num_heads: int) -> Self:
        """Loads a `torch.nn.MultiheadAttention`, with or without biases, `kdim` and `vdim`.

        Args:
            state_dict: the module's `state_dict()`, as tensors, which are copied, or as arrays.
            num_heads: the module's `num_heads`.

        Raises:
            ValueError: for a key that is missing, or that the module does not have.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"state_dict must be a mapping, got {type(state_dict).__name__}; "
                "pass module.state_dict()"
            )
        n = positive_size(num_heads, "num_heads")
        return cls(n, *_from_torch({k: x for k, x in state_dict.items() if x is not None}, n))

    def pack(self) -> Array:
        """Returns all the weights as one flat array, in their promoted dtype.

        The arrays follow each other in the order of `MultiHeadAttnWeightKind`, each row-major in
        the shape listed above. There is no header and no padding, and an absent array takes no
        space. This layout is stable. It differs from cuDNN's own layout, which is undocumented.
        """
        arrays = [x.ravel() for x in jax.tree.leaves(checked_weights(self))]
        return jnp.concatenate(arrays) if arrays else jnp.zeros(0)

    def unpack(self, buffer: ArrayLike) -> Self:
        """Reads a buffer from `pack` into weights with the same structure and shapes as `self`.

        The result has the buffer's dtype. Only the shapes of `self` are read, so `self` may come
        from `jax.eval_shape` on `init`.
        """
        return _unpack(jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, float), self), buffer)


def checked_weights(weights: MultiHeadAttnWeights) -> MultiHeadAttnWeights:
    """Returns the weights as JAX arrays whose shapes agree with each other.

    The constructor cannot check: JAX also calls it with stacked arrays, axes and placeholders.
    """
    if not isinstance(weights, MultiHeadAttnWeights):
        raise TypeError(
            f"weights must be MultiHeadAttnWeights, got {type(weights).__name__}; "
            "build them with MultiHeadAttnWeights.init or from_torch"
        )
    n, fields = positive_size(weights.num_heads, "num_heads"), {}
    for letter in "qkvo":
        name, bias = f"{letter}_weights", f"{letter}_biases"
        form = "[num_heads, outputs, inputs]"
        fields[name] = matrix = as_optional_parameter(weights[name], name, form, (n, None, None))
        if weights[bias] is None:
            continue
        if matrix is None:
            raise ValueError(f"{bias} needs {name}, which is None; remove the bias as well")
        rows, form = (1, "[1, outputs]") if letter == "o" else (n, "[num_heads, outputs]")
        fields[bias] = as_parameter(weights[bias], bias, form, (rows, matrix.shape[1]))
    return MultiHeadAttnWeights(n, **fields)


@copies_foreign
def _unpack(like: Any, buffer: Any) -> Any:
    leaves, tree = jax.tree.flatten(like)
    buffer = as_parameter(buffer, "buffer", "[packed size]", (sum(x.size for x in leaves),))
    return jax.tree.unflatten(tree, cut(buffer, [x.shape for x in leaves]))


def _head_size(embed_dim: int, num_heads: int) -> int:
    if embed_dim % num_heads:
        raise ValueError(f"num_heads must divide embed_dim = {embed_dim}, got {num_heads}")
    return embed_dim // num_heads


@copies_foreign
def _from_torch(state: dict[str, Any], n: int) -> list[Array | None]:
    """Returns the eight kinds in order."""
    if "bias_k" in state or "bias_v" in state:
        raise ValueError(
            "state_dict holds bias_k and bias_v, for which cuDNN's op has no place; "
            "only modules with add_bias_kv=False can be loaded"
        )
    separate = [f"{letter}_proj_weight" for letter in "qkv"]
    needed = ["out_proj.weight", *(["in_proj_weight"] if "in_proj_weight" in state else separate)]
    if not all(name in state for name in needed):
        raise ValueError(
            f"state_dict must hold out_proj.weight, and in_proj_weight or {', '.join(separate)}; "
            f"got {sorted(state)}. Pass the attention module's own state_dict()"
        )

    if unused := sorted(map(str, set(state) - {*needed, "in_proj_bias", "out_proj.bias"})):
        raise ValueError(
            f"state_dict holds {', '.join(unused)}, which would not be loaded; correct the "
            "spelling or remove the key. The biases are in_proj_bias and out_proj.bias"
        )

    def read(name: str, form: str, *shape: int | None) -> Any:
        return as_optional_parameter(state.get(name), name, form, shape)

    size = len(read("out_proj.weight", "[E, E]", None, None))
    out, head = read("out_proj.weight", "[E, E]", size, size), _head_size(size, n)
    if "in_proj_weight" in state:
        matrices = jnp.split(read("in_proj_weight", "[3E, E]", 3 * size, size), 3)
    else:
        matrices = [read(name, "[E, inputs]", size, None) for name in separate]
    in_bias, out_bias = read("in_proj_bias", "[3E]", 3 * size), read("out_proj.bias", "[E]", size)
    return [
        *(matrix.reshape(n, head, -1) for matrix in matrices),
        out.reshape(size, n, head).swapaxes(0, 1),
        *([None] * 3 if in_bias is None else in_bias.reshape(3, n, head)),
        None if out_bias is None else out_bias[None],
    ]
