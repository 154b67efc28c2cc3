"""Paddle's 18 jit kernels, as its reference implementation computes them, clipping included.

All take floating-point arrays with any leading batch axes, which broadcast. They compute in at
least float32, and results have the inputs' dtype. An activation is "sigmoid", "tanh", "relu" or
"identity", in any spelling that `to_kernel_type` accepts, and refers to this module's kernel of
that name.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxops.core import dispatch
from jaxops.core.arguments import (
    accumulation_dtype,
    as_array,
    as_floating,
    check_broadcasts_to,
    static_float,
)
from jaxops.core.foreign import accepts_foreign
from jaxops.core.tracing import compiled
from jaxops.numerics.cells import Activation, gru_reset, gru_update, lstm_cell
from jaxops.ops.crf import as_emissions
from jaxops.ops.crf_paths import TRELLIS
from jaxops.ops.normalization import layer_norm
from jaxops.ops.parameters import as_optional_parameter, as_parameter
from jaxops.ops.recurrent.activations import activation_name
from jaxops.ops.sequence_batch import over_batch

__all__ = [
    "CellResult",
    "RowNormResult",
    "TrellisResult",
    "crfdecoding",
    "gruh1",
    "gruhtpart1",
    "gruhtpart2",
    "layernorm",
    "lstmc1h1",
    "lstmctht",
    "vadd",
    "vaddbias",
    "vaddrelu",
    "vexp",
    "videntity",
    "vmul",
    "vrelu",
    "vscal",
    "vsigmoid",
    "vsub",
    "vtanh",
]


class CellResult(NamedTuple):
    """An LSTM step's cell and hidden state."""

    c: Array
    h: Array


class TrellisResult(NamedTuple):
    """The best score of a prefix that ends in each tag, and the tag before it."""

    alpha: Array
    track: Array


class RowNormResult(NamedTuple):
    """The normalized rows, and their statistics."""

    out: Array
    mean: Array
    variance: Array


def _relu(x: Array) -> Array:
    return jnp.where(x > 0, x, 0)


def _add_relu(x: Array, y: Array) -> Array:
    return _relu(x + y)


def _sigmoid(x: Array) -> Array:
    return jax.nn.sigmoid(jnp.clip(x, -40, 13))  # SIGMOID_THRESHOLD_MIN and _MAX upstream.


def _tanh(x: Array) -> Array:
    # This is 2 * _sigmoid(2 * x) - 1, without the cancellation near 0.
    return jnp.tanh(jnp.clip(x, -20, 6.5))


_ACTIVATIONS: Mapping[str, Activation] = {
    "sigmoid": _sigmoid,
    "tanh": _tanh,
    "relu": _relu,
    "identity": jnp.positive,
}


@accepts_foreign
def vmul(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `x * y`."""
    return _apply(_read_pair(x, y), formula=jnp.multiply)


@accepts_foreign
def vadd(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `x + y`."""
    return _apply(_read_pair(x, y), formula=jnp.add)


@accepts_foreign
def vaddrelu(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `vrelu(x + y)`."""
    return _apply(_read_pair(x, y), formula=_add_relu)


@accepts_foreign
def vsub(x: ArrayLike, y: ArrayLike) -> Array:
    """Returns `x - y`."""
    return _apply(_read_pair(x, y), formula=jnp.subtract)


@accepts_foreign
def vscal(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns `a * x` for a scalar `a`, in the dtype of `x`."""
    return _apply(_read_scalar_and_vector(a, x), formula=jnp.multiply, like_first=True)


@accepts_foreign
def vaddbias(a: ArrayLike, x: ArrayLike) -> Array:
    """Returns `a + x` for a scalar `a`, in the dtype of `x`."""
    return _apply(_read_scalar_and_vector(a, x), formula=jnp.add, like_first=True)


@accepts_foreign
def vrelu(x: ArrayLike) -> Array:
    """Returns `x` where it is above 0, and else 0. NaN gives 0."""
    return _apply([as_floating(x, "x")], formula=_relu)


@accepts_foreign
def videntity(x: ArrayLike) -> Array:
    """Returns `x`."""
    return as_floating(x, "x")


@accepts_foreign
def vexp(x: ArrayLike) -> Array:
    """Returns `exp(x)`, unclipped."""
    return _apply([as_floating(x, "x")], formula=jnp.exp)


@accepts_foreign
def vsigmoid(x: ArrayLike) -> Array:
    """Returns `1 / (1 + exp(-clip(x, -40, 13)))`.

    Example:
        >>> from jaxops.ports import paddle
        >>> round(float(paddle.vsigmoid(jnp.inf)), 6)
        0.999998
    """
    return _apply([as_floating(x, "x")], formula=_sigmoid)


@accepts_foreign
def vtanh(x: ArrayLike) -> Array:
    """Returns `2 * vsigmoid(2 * x) - 1`, which is at most 0.9999955."""
    return _apply([as_floating(x, "x")], formula=_tanh)


def _read_pair(x: Any, y: Any) -> list[Array]:
    x, y = as_array(x, "x"), as_array(y, "y")
    if not jnp.issubdtype(jnp.result_type(x, y), jnp.floating):
        raise TypeError(
            f"x and y must have a floating-point type, got {x.dtype} and {y.dtype}; "
            "cast them with astype(jnp.float32)"
        )
    _check_broadcast(x=x.shape, y=y.shape)
    return [x, y]


def _read_scalar_and_vector(a: Any, x: Any) -> list[Array]:
    a, x = as_array(a, "a"), as_floating(x, "x")
    if jnp.iscomplexobj(a):
        raise TypeError(f"a must be a real number, got {a.dtype}; pass a.real")
    check_broadcasts_to(a.shape, (*x.shape[:-1], 1), "a", "one scalar a row of x, [..., 1]")
    return [x, a]


def _check_broadcast(**shapes: tuple[int, ...]) -> None:
    try:
        jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        raise ValueError(
            f"{' and '.join(shapes)} must broadcast, got {shapes}; give each axis one size or 1"
        ) from None


@compiled
def _apply(
    operands: Sequence[Array | None],
    *,
    formula: Callable[..., Any],
    activations: tuple[str, ...] = (),
    like_first: bool = False,
) -> Any:
    """Calls `formula` on the widened operands and then the activations."""
    arrays = jax.tree.leaves(operands)
    dtype = jnp.result_type(*arrays[: 1 if like_first else None])
    wide = accumulation_dtype(jnp.result_type(*arrays))
    operands = jax.tree.map(lambda x: x.astype(wide), operands)
    results = formula(*operands, *(_ACTIVATIONS[name] for name in activations))
    return jax.tree.map(lambda y: y.astype(dtype), results)


@accepts_foreign
def lstmctht(
    gates: ArrayLike,
    c_prev: ArrayLike,
    *,
    peephole: ArrayLike | None = None,
    act_gate: str | int = "sigmoid",
    act_cand: str | int = "tanh",
    act_cell: str | int = "tanh",
) -> CellResult:
    """Returns (c, h), each [..., D], after one LSTM step.

        c = act_cand(zc) * act_gate(zi + pi * c_prev) + c_prev * act_gate(zf + pf * c_prev)
        h = act_cell(c) * act_gate(zo + po * c)

    Args:
        gates: [..., 4D]: the pre-activations zc, zi, zf and zo.
        c_prev: [..., D].
        peephole: [3D]: pi, pf and po. None means zeros.
        act_gate: the gates' activation.
        act_cand: the candidate's activation.
        act_cell: the cell's activation.

    Example:
        >>> from jaxops.ports import paddle
        >>> paddle.lstmctht(jnp.zeros(4), jnp.ones(1), act_cell="identity").h.tolist()
        [0.25]
    """
    operands = _read_cell(gates, 4, peephole, c_prev=c_prev)
    names = _names(act_gate=act_gate, act_cand=act_cand, act_cell=act_cell)
    return _apply(operands, formula=_lstm, activations=names)


@accepts_foreign
def lstmc1h1(
    gates: ArrayLike,
    *,
    peephole: ArrayLike | None = None,
    act_gate: str | int = "sigmoid",
    act_cand: str | int = "tanh",
    act_cell: str | int = "tanh",
) -> CellResult:
    """Runs the first LSTM step: `lstmctht` with `c = act_cand(zc) * act_gate(zi)`."""
    names = _names(act_gate=act_gate, act_cand=act_cand, act_cell=act_cell)
    return _apply(_read_cell(gates, 4, peephole), formula=_lstm, activations=names)


@accepts_foreign
def gruh1(
    gates: ArrayLike, *, act_gate: str | int = "sigmoid", act_cand: str | int = "tanh"
) -> Array:
    """Returns `act_gate(zu) * act_cand(zs)`, for `gates` [..., 3D] that hold zu, zr and zs."""
    names = _names(act_gate=act_gate, act_cand=act_cand)
    return _apply(_read_cell(gates, 3)[:2], formula=_gru_update, activations=names)


@accepts_foreign
def gruhtpart1(gates: ArrayLike, h_prev: ArrayLike, *, act_gate: str | int = "sigmoid") -> Array:
    """Returns `act_gate(zr) * h_prev`, for `gates` as in `gruh1` and `h_prev` [..., D]."""
    operands = _read_cell(gates, 3, h_prev=h_prev)[:2]
    return _apply(operands, formula=_gru_reset, activations=_names(act_gate=act_gate))


@accepts_foreign
def gruhtpart2(
    gates: ArrayLike,
    h_prev: ArrayLike,
    *,
    act_gate: str | int = "sigmoid",
    act_cand: str | int = "tanh",
) -> Array:
    """Returns `u * act_cand(zs) + (1 - u) * h_prev` for `u = act_gate(zu)`; see `gruhtpart1`."""
    names = _names(act_gate=act_gate, act_cand=act_cand)
    return _apply(_read_cell(gates, 3, h_prev=h_prev)[:2], formula=_gru_update, activations=names)


def _names(**activations: Any) -> tuple[str, ...]:
    return tuple(activation_name(value, name) for name, value in activations.items())


def _read_cell(gates: Any, blocks: int, peephole: Any = None, **state: Any) -> list[Array | None]:
    """Returns the gates, the one state if one is named, and the peepholes."""
    gates, previous = as_floating(gates, "gates"), None
    if gates.ndim == 0 or gates.shape[-1] % blocks:
        raise ValueError(f"gates must have shape [..., {blocks}D], got {gates.shape}")
    size = gates.shape[-1] // blocks
    for name, value in state.items():
        previous = as_floating(value, name)
        if previous.shape[-1:] != (size,):
            raise ValueError(
                f"{name} must have shape [..., {size}] for gates of shape {gates.shape}, "
                f"got {previous.shape}"
            )
        _check_broadcast(**{"the batch axes of gates": gates.shape[:-1], name: previous.shape[:-1]})
    return [gates, previous, as_optional_parameter(peephole, "peephole", "[3D]", (3 * size,))]


def _lstm(
    gates: Array, c_prev: Array | None, peephole: Array | None, *activations: Activation
) -> CellResult:
    peepholes = None if peephole is None else jnp.split(peephole, 3)
    return CellResult(*lstm_cell(jnp.split(gates, 4, axis=-1), c_prev, peepholes, *activations))


def _gru_reset(gates: Array, h_prev: Array, act_gate: Activation) -> Array:
    return gru_reset(jnp.split(gates, 3, axis=-1)[1], h_prev, act_gate)


def _gru_update(
    gates: Array, h_prev: Array | None, act_gate: Activation, act_cand: Activation
) -> Array:
    update_gate, _, candidate = jnp.split(gates, 3, axis=-1)
    return gru_update(update_gate, candidate, h_prev, act_gate, act_cand)


@accepts_foreign
def crfdecoding(emission: ArrayLike, transition: ArrayLike) -> TrellisResult:
    """Returns (alpha, track), each [..., T, N]: the forward half of Viterbi's algorithm.

        alpha[0] = transition[0] + emission[0]
        alpha[t, i] = max_j(alpha[t - 1, j] + transition[2 + j, i]) + emission[t, i]

    `track[t, i]` is the lowest such j, and -1 in row 0. The maximum ignores NaN, and is at least
    the most negative finite number. `jaxops.crf_decode` is the whole algorithm.

    Args:
        emission: [..., T, N].
        transition: [N + 2, N]: the start scores, the end scores (not read), and the transitions.
    """
    emission = as_emissions(emission, "emission")
    n = emission.shape[-1]
    return _trellis(emission, as_parameter(transition, "transition", "[N + 2, N]", (n + 2, n)))


@compiled
def _trellis(emission: Array, transition: Array) -> TrellisResult:
    dtype, wide = emission.dtype, accumulation_dtype(emission.dtype, transition.dtype)
    lowest = float(jnp.finfo(dtype).min)

    def rows(emission: Array, transition: Array) -> list[Array]:
        scores = {"emissions": emission, "start": transition[0], "transitions": transition[2:]}
        operands = {name: x.astype(wide) for name, x in scores.items()}
        alpha, track = dispatch.run(TRELLIS, "crfdecoding", operands, None, lowest=lowest)
        return [alpha.astype(dtype), track]

    return TrellisResult(
        *over_batch(rows, emission.shape[:-2], emission, transition, num_results=2)
    )


@accepts_foreign
def layernorm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-5,
) -> RowNormResult:
    """Returns (out, mean, variance): `jaxops.layer_norm` over the last axis of `x` [..., N].

    `scale` and `bias` are [N]. As upstream, `epsilon` is first rounded to float32.
    """
    epsilon = float(np.float32(static_float(epsilon, "epsilon")))
    return RowNormResult(*layer_norm(x, scale, bias, epsilon=epsilon, return_stats=True))
