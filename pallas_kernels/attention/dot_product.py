"""The forward pass, the backward pass, and the calls that the kernels refuse."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.attention import (
    backward_kernels,
    decode,
    forward_kernel,
    functions,
    tracing,
    visibility,
)
from pallas_kernels.attention.backward_kernels import Upstream
from pallas_kernels.attention.band import Band
from pallas_kernels.attention.functions import Closures, Functions
from pallas_kernels.attention.operands import Call as KernelCall
from pallas_kernels.attention.operands import Operands, round_up
from pallas_kernels.attention.softmax import Scoring, sink_weight
from pallas_kernels.attention.tiles import MAX_HEAD_SIZE, Tiles, uses_wgmma
from pallas_kernels.gpus import Capability, limits

_HALF = (jnp.float16, jnp.bfloat16)
# A float32 log-sum-exp beyond this is rounded by more than a float16 probability is.
_COARSE_LSE = 2**12
_USUAL_TILE, _LONGEST_TILE = 64, 128
# Beyond this a call is decoding, and a copy of the cache would cost more than the rest.
_MOST_KEYS_TO_A_QUERY = 64
# `wgmma`'s tiles cannot slide. By an H100's peak rates, it repays padding beyond this length.
_LONGEST_WITHOUT_WGMMA = 1024


class Call(NamedTuple):
    """A call as jaxops names it. `operands.Operands` and `operands.Call` describe the fields."""

    query: Array
    key: Array
    value: Array
    key_start: Array
    key_end: Array
    scale: float
    heads_first: bool
    unrounded: bool
    padded: bool
    capability: Capability
    interpret: bool
    wanted: frozenset[str] = frozenset()
    bias: Array | None = None
    mask: Array | None = None
    sinks: Array | None = None
    traced_scale: Array | None = None
    soft_cap: float | None = None
    dropout_seeds: Array | None = None
    dropout_rate: float = 0.0
    band: tuple[int, int] | None = None
    reach: int | None = None
    sloped: bool = False
    multiprocessors: int | None = None
    tiles: Tiles | None = None
    indices: tuple[Array, ...] = ()
    mask_mod: Any = None
    mask_arrays: tuple[Array, ...] = ()
    bias_mod: Any = None
    bias_arrays: tuple[Array, ...] = ()
    score_mod: Any = None
    score_arrays: tuple[Array, ...] = ()
    blocks: Array | None = None
    block_size: int = 1

    @property
    def families(self) -> tuple[str, ...]:
        """The probes that vouch for the call. A feature with code of its own has its own."""
        used = {
            "attention": True,
            "biased attention": self.bias is not None or self.mask is not None,
            "attention dropout": self.dropout_rate > 0,
            "wide attention": max(self.key.shape[-1], self.value.shape[-1]) > 128,
            "flex attention": bool(self.indices),
        }
        return tuple(family for family, is_used in used.items() if is_used)

    @property
    def functions(self) -> Functions | None:
        mods = (self.mask_mod, self.bias_mod, self.score_mod)
        return Functions(*mods, self.block_size) if self.indices else None


def unsupported_reason(arguments: Call) -> str | None:
    """Returns why the kernels cannot take a call, or None."""
    query, key, value = arguments.query, arguments.key, arguments.value
    if any(0 in x.shape for x in (query, key, value)):
        return "an axis is empty"
    if query.dtype not in _HALF:
        return f"the kernels take float16 and bfloat16, and the query is {query.dtype}"
    if not query.dtype == key.dtype == value.dtype:
        return (
            "the tensor cores multiply arrays of one type, and query, key and value are "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    if (size := max(key.shape[-1], value.shape[-1])) > MAX_HEAD_SIZE:
        return f"the kernels take head sizes up to {MAX_HEAD_SIZE}, not {size}"
    if "bias" in arguments.wanted:
        return "the kernels do not compute the gradient of a bias"
    if "traced_scale" in arguments.wanted:
        return "the kernels do not compute the gradient of the scale"
    if any("_arrays" in name for name in arguments.wanted):
        return "the kernels do not compute the gradient of an array that score_mod closes over"
    if (own := arguments.functions) is None:
        return None
    return own.unsupported_reason() or (own.unsupported_slope() if arguments.wanted else None)


def slower_reason(arguments: Call) -> str | None:
    """Returns why XLA should be the better choice, or None."""
    queries, keys = (x.shape[-2 if arguments.heads_first else -3] for x in arguments[:2])
    if arguments.functions is not None and queries * _MOST_KEYS_TO_A_QUERY < keys:
        return "the decoding kernel takes no functions, and the other would copy the cache"
    # No limit on the batch can help here: `vmap` may yet add one.
    padded_pairs = round_up(queries, _USUAL_TILE) * round_up(keys, _USUAL_TILE)
    short = queries > decode.FEW_QUERIES and max(queries, keys) < _LONGEST_TILE
    if keys < _USUAL_TILE or (short and padded_pairs > 2 * queries * keys):
        return "the sequences are short, and padding them to whole tiles would multiply the memory"
    return None


def forward(arguments: Call) -> tuple[Array, Array]:
    """Returns the output and the log-sum-exp."""
    operands, call = _gather(arguments)
    decoding = call.functions is None and decode.suits(operands, call)
    out, lse = (decode if decoding else forward_kernel).attend(operands, call)
    return out, call.time_last(lse)


def backward(
    arguments: Call, outputs: Sequence[Array], cotangents: Sequence[Array | None]
) -> dict[str, Array]:
    """Returns the gradient of each operand that is wanted."""
    (operands, call), names = _gather(arguments), arguments.wanted
    (out, lse), (d_out, d_lse) = outputs, cotangents
    d_out = jnp.zeros_like(out) if d_out is None else d_out
    live = jnp.bool(True)
    if call.functions is not None:
        # What they hide is not known. Where a vector that is not finite took part, the
        # log-sum-exp is NaN and shows it.
        usable = functions.finite(d_out)
        d_out, live = jnp.where(usable, d_out, 0), call.time_last(lse != -jnp.inf)
        lse = jnp.where(usable[..., 0] | (lse == -jnp.inf), lse, jnp.nan)
        query, key, value = (jnp.where(functions.finite(x), x, 0) for x in operands[:3])
        operands = operands._replace(query=query, key=key, value=value)
    elif call.padded:
        live, seen = visibility.live_queries(operands, call), visibility.seen_keys(operands, call)
        d_out = visibility.zero_padding(d_out, live, call)
        operands = operands._replace(
            query=visibility.zero_padding(operands.query, live, call),
            key=visibility.zero_padding(operands.key, seen, call),
            value=visibility.zero_padding(operands.value, seen, call),
        )

    lse = call.time_last(lse)
    # Logits that all overflowed to -inf leave a query as dead as one that sees no key.
    live &= lse != -jnp.inf
    d_out = d_out.astype(jnp.float32)
    if any(x is not None for x in (arguments.bias, arguments.bias_mod, arguments.score_mod)):
        correction = call.time_last(_rounding_correction(operands, call, jnp.where(live, lse, 0)))
        d_out, d_lse = d_out * correction[..., None], None if d_lse is None else d_lse * correction
    # The baseline must come from the very numbers that the kernels take, and XLA may skip a cast.
    dtype = arguments.query.dtype
    rounded = lax.reduce_precision(d_out, jnp.finfo(d_out.dtype).nexp, jnp.finfo(dtype).nmant)
    baseline = (rounded * out).sum(-1)
    baseline = call.time_last(baseline if d_lse is None else baseline - d_lse)
    d_out = d_out.astype(dtype)
    upstream = Upstream(
        d_out, jnp.where(live, lse / call.scoring.unit, jnp.inf), jnp.where(live, baseline, 0)
    )

    gradients = {}
    if "query" in names:
        gradients["query"] = backward_kernels.query_gradient(operands, upstream, call)
    if cached := [name for name in ("key", "value") if name in names]:
        gradients |= backward_kernels.key_value_gradients(operands, upstream, call, cached)
    if operands.sinks is not None and "sinks" in names:
        terms = jnp.where(
            lse == -jnp.inf, 0, sink_weight(operands.sinks[..., None], lse) * baseline
        )
        gradients["sinks"] = backward_kernels.sum_over_shared(-terms.sum(-1), operands.sinks)
    return gradients


def _rounding_correction(operands: Operands, call: KernelCall, lse: Array) -> Array:
    """Returns 1 over each query's sum of `exp(logits - lse)`, as `[..., N, T]`.

    With a bias like -1e9 on all of a query's keys, float32 rounds the logarithm of the sum away.
    One more forward pass, with `-lse` as a last bias, recovers it. It runs only for such calls.
    """
    coarse = jnp.abs(lse) > _COARSE_LSE

    def measure() -> Array:
        biases = (*operands.biases, -lse[..., None])
        shifted = operands._replace(biases=biases, sinks=None, dropout_seeds=None)
        total = jnp.exp(forward_kernel.attend(shifted, call._replace(shifted=True))[1])
        if operands.sinks is not None:
            total += sink_weight(operands.sinks[..., None], lse)
        return jnp.where(coarse & (total != 0), 1 / total, 1)

    return lax.cond(coarse.any(), measure, lambda: jnp.ones_like(lse))


def _gather(arguments: Call) -> tuple[Operands, KernelCall]:
    bias, mask, traced_scale = arguments.bias, arguments.mask, arguments.traced_scale
    biases = []
    if bias is not None:
        biases.append(bias if bias.dtype in _HALF else bias.astype(jnp.float32))
    if mask is not None:  # Last, so that it hides whatever the bias holds.
        biases.append(jnp.where(mask, jnp.bfloat16(0), jnp.bfloat16(-jnp.inf)))
    closures = None
    if arguments.indices:
        arrays = (arguments.mask_arrays, arguments.bias_arrays, arguments.score_arrays)
        flat = ([tracing.stored(x, arguments.query.ndim - 3) for x in group] for group in arrays)
        closures = Closures(arguments.indices, *flat)
    regular = not biases and closures is None
    adjusted = not regular or traced_scale is not None
    time_axis = -2 if arguments.heads_first else -3
    lengths = arguments.query.shape[time_axis], arguments.key.shape[time_axis]
    return (
        Operands(
            arguments.query,
            arguments.key,
            arguments.value,
            arguments.key_start,
            arguments.key_end,
            tuple(biases),
            arguments.sinks,
            traced_scale,
            arguments.dropout_seeds,
            closures,
            arguments.blocks,
        ),
        KernelCall(
            Scoring(arguments.scale, arguments.soft_cap, adjusted),
            arguments.heads_first,
            jnp.float32 if arguments.unrounded else arguments.query.dtype,
            arguments.padded,
            arguments.capability,
            arguments.interpret,
            arguments.tiles,
            arguments.multiprocessors or limits(arguments.capability).multiprocessors,
            None if arguments.band is None else Band(*arguments.band, *lengths),
            arguments.reach,
            arguments.sloped,
            arguments.dropout_rate,
            arguments.band is not None and regular and _may_slide(lengths, arguments),
            arguments.functions,
        ),
    )


def _may_slide(lengths: tuple[int, int], arguments: Call) -> bool:
    if min(lengths) < _LONGEST_TILE or arguments.tiles is not None:
        return False
    if uses_wgmma("forward", arguments.capability):
        return max(lengths) <= _LONGEST_WITHOUT_WGMMA and any(n % _LONGEST_TILE for n in lengths)
    return True
