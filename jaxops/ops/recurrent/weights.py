"""The weights of the recurrent layers, and their loaders."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, ParamSpec, Self, TypeAlias, TypeVar, get_args

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxops.core.arguments import static_flag
from jaxops.core.serialization import serializable
from jaxops.ops.parameters import (
    as_optional_parameter,
    as_parameter,
    copies_foreign,
    cut,
    positive_size,
    uniform,
)
from jaxops.ops.recurrent.activations import activation_name

P = ParamSpec("P")
R = TypeVar("R")
Convention: TypeAlias = Literal["torch", "paddle", "paddle_origin"]
_STATIC = {"static": True}
# Our gates' indices in PyTorch's order, which is input, forget, candidate, output for an LSTM, and
# reset, update, candidate for a GRU.
LSTM_ORDER, GRU_ORDER = (2, 0, 1, 3), (1, 0, 2)


def _explains_keys(loader: Callable[P, R]) -> Callable[P, R]:
    """Adds the remedy to Python's error for a state dictionary that does not fit `loader`."""

    @functools.wraps(loader)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        signature = inspect.signature(loader)
        try:
            signature.bind_partial(*args, **kwargs)  # Reports a wrong name before a missing one.
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(
                f"{loader.__qualname__}: {error}; pass one cell's weight_ih, weight_hh, bias_ih "
                "and bias_hh, or load a whole module with RNNWeights.from_torch(state_dict)"
            ) from None
        return loader(*args, **kwargs)

    return wrapper


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LSTMWeights:
    """The weights of `lstm`, for inputs of size M and a state of size D.

    A pytree whose leaves are the arrays; the activations are static. Blocks of D columns belong
    to the candidate and the input, forget and output gates, in that order.

    Attributes:
        weight_x: [M, 4D].
        weight_h: [D, 4D].
        bias: [4D], or None.
        peephole: [3D] for the input, forget and output gates, or None.
        act_gate: the gates' activation: "sigmoid", "tanh", "relu" or "identity".
        act_cand: the candidate's activation.
        act_cell: the activation applied to the cell state to give the hidden state.

    Example:
        >>> jaxops.LSTMWeights.init(jax.random.key(0), 3, 5).weight_h.shape
        (5, 20)
    """

    weight_x: Array
    weight_h: Array
    bias: Array | None = None
    peephole: Array | None = None
    act_gate: str = dataclasses.field(default="sigmoid", metadata=_STATIC)
    act_cand: str = dataclasses.field(default="tanh", metadata=_STATIC)
    act_cell: str = dataclasses.field(default="tanh", metadata=_STATIC)

    @classmethod
    def init(
        cls, key: Array, input_size: int, hidden_size: int, *, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """Initializes weights like `torch.nn.LSTM`: uniformly within ±1 / sqrt(hidden_size)."""
        return cls.from_torch(*_draw(key, input_size, hidden_size, 4, dtype))

    @classmethod
    @copies_foreign
    def from_paddle(
        cls,
        weight_x: ArrayLike,
        weight_h: ArrayLike,
        bias: ArrayLike | None,
        peephole: ArrayLike | None = None,
        *,
        act_gate: str | int = "sigmoid",
        act_cand: str | int = "tanh",
        act_cell: str | int = "tanh",
    ) -> "LSTMWeights":
        """Loads the weights of Paddle's `lstm` or `fusion_lstm`, which use this class's layout.

        Paddle stores the peepholes after the bias, in one array [1, 7D]: pass the two parts.
        """
        given: Any = (weight_x, weight_h, bias, peephole, act_gate, act_cand, act_cell)
        return checked_lstm(cls(*given))

    @classmethod
    @_explains_keys
    @copies_foreign
    def from_torch(
        cls, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None
    ) -> Self:
        """Loads one layer and direction of `torch.nn.LSTM`, or a `torch.nn.LSTMCell`.

        Args:
            weight_ih: [4D, M], a tensor or an array. Tensors are copied.
            weight_hh: [4D, D].
            bias_ih: [4D], or None.
            bias_hh: [4D], or None. The two biases are stored as their sum.
        """
        weight_x, weight_h, bias_x, bias_h = _read_torch(
            weight_ih, weight_hh, bias_ih, bias_hh, LSTM_ORDER
        )
        return cls(weight_x, weight_h, add_biases(bias_x, bias_h))


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class GRUWeights:
    """The weights of `gru`, for inputs of size M and a state of size D.

    A pytree whose leaves are the arrays; the convention and the activations are static. Blocks of
    D columns belong to the update gate, the reset gate and the candidate, in that order.

    Attributes:
        weight_x: [M, 3D].
        weight_h: [D, 3D].
        bias: [3D], or None.
        candidate_bias: [D], or None: PyTorch's hidden bias of the candidate, which the reset gate
            multiplies. Paddle has none.
        convention: "torch", "paddle" or "paddle_origin". `gru` gives their formulas.
        act_gate: the gates' activation: "sigmoid", "tanh", "relu" or "identity".
        act_cand: the candidate's activation.

    Example:
        >>> jaxops.GRUWeights.init(jax.random.key(0), 3, 5).convention
        'torch'
    """

    weight_x: Array
    weight_h: Array
    bias: Array | None = None
    candidate_bias: Array | None = None
    convention: Convention = dataclasses.field(default="torch", metadata=_STATIC)
    act_gate: str = dataclasses.field(default="sigmoid", metadata=_STATIC)
    act_cand: str = dataclasses.field(default="tanh", metadata=_STATIC)

    @classmethod
    def init(
        cls, key: Array, input_size: int, hidden_size: int, *, dtype: DTypeLike = jnp.float32
    ) -> Self:
        """Initializes weights like `torch.nn.GRU`, with the "torch" convention."""
        return cls.from_torch(*_draw(key, input_size, hidden_size, 3, dtype))

    @classmethod
    @copies_foreign
    def from_paddle(
        cls,
        weight_x: ArrayLike,
        weight_h_packed: ArrayLike,
        bias: ArrayLike | None,
        *,
        origin_mode: bool = False,
        act_gate: str | int = "sigmoid",
        act_cand: str | int = "tanh",
    ) -> "GRUWeights":
        """Loads the weights of Paddle's `gru` or `fusion_gru`.

        Args:
            weight_x: [M, 3D].
            weight_h_packed: [D, 3D] as Paddle stores it. Its memory holds the gates' [D, 2D]
                matrix and then the candidate's [D, D]: they are not blocks of columns.
            bias: [3D], or None.
            origin_mode: whether the update gate weighs the old state rather than the candidate.
            act_gate: the gates' activation.
            act_cand: the candidate's activation.
        """
        packed, size = _read_recurrent(weight_h_packed, "weight_h_packed", 3)
        weight_h = jnp.hstack(cut(packed.ravel(), [(size, 2 * size), (size, size)]))
        convention = "paddle_origin" if static_flag(origin_mode, "origin_mode") else "paddle"
        given: Any = (weight_x, weight_h, bias, None, convention, act_gate, act_cand)
        return checked_gru(cls(*given))

    @classmethod
    @_explains_keys
    @copies_foreign
    def from_torch(
        cls, weight_ih: Any, weight_hh: Any, bias_ih: Any = None, bias_hh: Any = None
    ) -> Self:
        """Loads one layer and direction of `torch.nn.GRU`, or a `torch.nn.GRUCell`.

        Args:
            weight_ih: [3D, M], a tensor or an array. Tensors are copied.
            weight_hh: [3D, D].
            bias_ih: [3D], or None.
            bias_hh: [3D], or None. The gates' two biases are stored as their sum.
        """
        weight_x, weight_h, bias_x, bias_h = _read_torch(
            weight_ih, weight_hh, bias_ih, bias_hh, GRU_ORDER
        )
        return cls(weight_x, weight_h, *gru_biases(bias_x, bias_h))


def checked_lstm(weights: LSTMWeights) -> LSTMWeights:
    """Returns the weights as JAX arrays of agreeing shapes, with canonical activation names.

    The constructor cannot check: JAX also calls it with stacked arrays, axes and placeholders.
    """
    shared, size = _check_shared(weights, LSTMWeights, 4)
    return LSTMWeights(
        **shared,
        peephole=as_optional_parameter(weights.peephole, "peephole", "[3D]", (3 * size,)),
        act_cell=activation_name(weights.act_cell, "act_cell"),
    )


def checked_gru(weights: GRUWeights) -> GRUWeights:
    """Returns GRU weights as JAX arrays of agreeing shapes, with canonical activation names."""
    shared, size = _check_shared(weights, GRUWeights, 3)
    if weights.convention not in get_args(Convention):
        raise ValueError(
            f"convention must be one of {get_args(Convention)}, got {weights.convention!r}"
        )
    bias = as_optional_parameter(weights.candidate_bias, "candidate_bias", "[D]", (size,))
    if bias is not None and weights.convention != "torch":
        raise ValueError(
            f"the convention {weights.convention!r} has no candidate_bias; "
            "add it to the last third of bias"
        )
    return GRUWeights(**shared, candidate_bias=bias, convention=weights.convention)


def _check_shared(weights: Any, cls: type, blocks: int) -> tuple[dict[str, Any], int]:
    """Checks the fields that both classes have; returns them and the size of the state."""
    if not isinstance(weights, cls):
        raise TypeError(
            f"weights must be {cls.__name__}, got {type(weights).__name__}; "
            f"build them with {cls.__name__}.init, from_torch or from_paddle"
        )
    given: Any = weights
    weight_h, size = _read_recurrent(given.weight_h, "weight_h", blocks)
    width = blocks * size
    return {
        "weight_x": as_parameter(given.weight_x, "weight_x", f"[M, {blocks}D]", (None, width)),
        "weight_h": weight_h,
        "bias": as_optional_parameter(given.bias, "bias", f"[{blocks}D]", (width,)),
        "act_gate": activation_name(given.act_gate, "act_gate"),
        "act_cand": activation_name(given.act_cand, "act_cand"),
    }, size


def _read_recurrent(weight: Any, name: str, blocks: int) -> tuple[Array, int]:
    form = f"[D, {blocks}D]"
    size = len(as_parameter(weight, name, form, (None, None)))
    return as_parameter(weight, name, form, (size, blocks * size)), size


def _read_torch(
    weight_ih: Any, weight_hh: Any, bias_ih: Any, bias_hh: Any, order: Sequence[int]
) -> list[Any]:
    """Checks PyTorch's four arrays, and returns them with the gates last and in our order."""
    rows = f"{len(order)}D"
    size = as_parameter(weight_hh, "weight_hh", f"[{rows}, D]", (None, None)).shape[1]
    height = len(order) * size
    weight_hh = as_parameter(weight_hh, "weight_hh", f"[{rows}, D]", (height, size))
    arrays = [
        as_parameter(weight_ih, "weight_ih", f"[{rows}, M]", (height, None)),
        weight_hh,
        as_optional_parameter(bias_ih, "bias_ih", f"[{rows}]", (height,)),
        as_optional_parameter(bias_hh, "bias_hh", f"[{rows}]", (height,)),
    ]
    return jax.tree.map(lambda x: reordered(x, order).T, arrays)


def reordered(x: Array, order: Sequence[int]) -> Array:
    """Puts the gates along the first axis in another order."""
    gates = jnp.split(x, len(order))
    return jnp.concatenate([gates[i] for i in order])


def add_biases(a: Array | None, b: Array | None) -> Array | None:
    return b if a is None else a if b is None else a + b


def gru_biases(bias_x: Array | None, bias_h: Array | None) -> tuple[Array | None, Array | None]:
    """Builds a GRU's `bias` and `candidate_bias` from PyTorch's two biases, in our gate order."""
    if bias_h is None:
        return bias_x, None
    size = len(bias_h) // 3
    return add_biases(bias_x, jnp.pad(bias_h[: 2 * size], (0, size))), bias_h[2 * size :]


def _draw(
    key: Array, input_size: int, hidden_size: int, blocks: int, dtype: DTypeLike
) -> list[Array]:
    """Draws PyTorch's four arrays."""
    inputs, size = (
        positive_size(input_size, "input_size"),
        positive_size(hidden_size, "hidden_size"),
    )
    shapes = [(blocks * size, *trailing) for trailing in [(inputs,), (size,), (), ()]]
    return [
        x * size**-0.5 for x in uniform(key, shapes, dtype, input_size=inputs, hidden_size=size)
    ]
