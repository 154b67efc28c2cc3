"""The weights of a whole `torch.nn.LSTM` or `torch.nn.GRU`."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxops.core.arguments import static_flag
from jaxops.core.serialization import serializable
from jaxops.ops.parameters import as_parameter, copies_foreign, positive_size, uniform
from jaxops.ops.recurrent.weights import GRU_ORDER, LSTM_ORDER, reordered

Cell: TypeAlias = Literal["lstm", "gru"]
_ORDERS = {"lstm": LSTM_ORDER, "gru": GRU_ORDER}
_PROJECTION = "weight_hr"
# Each layer adds arrays and a loop to compile, however small it is.
_MOST_LAYERS = 1024


@serializable
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RNNWeights:
    """The weights of `rnn`: a pytree with a leaf for each of PyTorch's parameters.

    Attributes:
        layers: for each layer, one dictionary per direction. "weight_ih", "weight_hh" and the
            optional "bias_ih" and "bias_hh" have the layout of `LSTMWeights` or `GRUWeights`. An
            LSTM may have a projection "weight_hr", [D, P].
        cell: "lstm" or "gru".

    Example:
        >>> weights = jaxops.RNNWeights.init(jax.random.key(0), "gru", 3, 5, bidirectional=True)
        >>> weights.to_torch()["weight_ih_l0_reverse"].shape
        (15, 3)
    """

    layers: tuple[tuple[dict[str, Array], ...], ...]
    cell: Cell = dataclasses.field(metadata={"static": True})

    @classmethod
    def init(
        cls,
        key: Array,
        cell: Cell,
        input_size: int,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dtype: DTypeLike = jnp.float32,
    ) -> Self:
        """Initializes weights as PyTorch does: uniformly within ±1 / sqrt(hidden_size)."""
        given = {"input_size": input_size, "hidden_size": hidden_size, "num_layers": num_layers}
        first, size, depth = (positive_size(x, name) for name, x in given.items())
        if depth > _MOST_LAYERS:
            raise ValueError(f"num_layers must be at most {_MOST_LAYERS}, got {depth}")
        directions = 1 + static_flag(bidirectional, "bidirectional")
        gates, shapes = len(_order(cell)) * size, {}
        for layer, direction in np.ndindex(depth, directions):
            inputs = directions * size if layer else first
            own = {"weight_ih": (gates, inputs), "weight_hh": (gates, size)}
            for name, shape in (own | dict.fromkeys(["bias_ih", "bias_hh"], (gates,))).items():
                shapes[name + _suffix(layer, direction)] = shape
        arrays = (x * size**-0.5 for x in uniform(key, list(shapes.values()), dtype, **given))
        return cls.from_torch(dict(zip(shapes, arrays, strict=True)))

    @classmethod
    @copies_foreign
    def from_torch(cls, state_dict: Mapping[str, Any]) -> Self:
        """Loads the `state_dict()` of an `nn.LSTM` or `nn.GRU`. Tensors are copied.

        The cell, layers, directions and any projection are inferred from its names and shapes.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(
                f"state_dict must be a mapping, got {type(state_dict).__name__}; pass "
                "module.state_dict()"
            )
        left = dict(state_dict)

        def take(name: str, form: str, *shape: int | None) -> Array:
            if name not in left:
                raise ValueError(
                    f"state_dict has no {name}; check the spelling, and pass that of the nn.LSTM "
                    "or nn.GRU itself, whose names have no prefix"
                )
            return as_parameter(left.pop(name), name, form, shape)

        gates, width = take("weight_hh_l0", "[gates, D]", None, None).shape
        left, projects = dict(state_dict), f"{_PROJECTION}_l0" in state_dict
        cell: Cell = "lstm" if projects or gates == 4 * width else "gru"
        if gates % len(_ORDERS[cell]) or (cell == "gru" and gates != 3 * width):
            raise ValueError(
                f"weight_hh_l0 must have shape [4D, D] for an LSTM or [3D, D] for a GRU, got "
                f"{(gates, width)}"
            )
        directions, biases = (
            1 + ("weight_ih_l0_reverse" in left),
            ["bias_ih", "bias_hh"] * ("bias_ih_l0" in left),
        )

        def read(layer: int, direction: int) -> dict[str, Array]:
            end, inputs = _suffix(layer, direction), directions * width if layer else None
            own = {"weight_ih": take(f"weight_ih{end}", "[gates, inputs]", gates, inputs)}
            own["weight_hh"] = take(f"weight_hh{end}", "[gates, D]", gates, width)
            own |= {name: take(name + end, "[gates]", gates) for name in biases}
            own = {name: reordered(x, _ORDERS[cell]).T for name, x in own.items()}
            if projects:
                own[_PROJECTION] = take(_PROJECTION + end, "[P, D]", width, gates // 4).T
            return own

        numbers = itertools.takewhile(
            lambda i: i == 0 or f"weight_ih_l{i}" in left, itertools.count()
        )
        layers = tuple(tuple(read(i, d) for d in range(directions)) for i in numbers)
        if left:
            raise ValueError(
                f"state_dict holds {', '.join(map(str, left))}, which this nn.{cell.upper()} would "
                "not load; correct the spelling or remove the key. Names are like bias_ih_l0"
            )
        return cls(layers, cell)

    def to_torch(self) -> dict[str, np.ndarray[Any, Any]]:
        """Returns a PyTorch `state_dict`, as NumPy arrays that `torch.from_numpy` accepts.

        NumPy has no native bfloat16 or float8, so those are widened to float32, which is exact.
        """
        return dict(self._parameters())

    def _parameters(self) -> Iterator[tuple[str, np.ndarray[Any, Any]]]:
        back = np.argsort(_order(self.cell))
        for i, layer in enumerate(self.layers):
            for direction, own in enumerate(layer):
                for name, x in own.items():
                    stored = np.asarray(x).T
                    if not np.issubdtype(stored.dtype, np.floating):
                        stored = stored.astype(np.float32)
                    if name != _PROJECTION:
                        stored = stored.reshape(len(back), -1)[back].reshape(stored.shape)
                    yield name + _suffix(i, direction), np.array(stored, order="C")


def _order(cell: Any) -> tuple[int, ...]:
    if not isinstance(cell, str) or cell not in _ORDERS:
        raise ValueError(f"cell must be 'lstm' or 'gru', got {cell!r}")
    return _ORDERS[cell]


def _suffix(layer: int, direction: int) -> str:
    return f"_l{layer}" + "_reverse" * direction
