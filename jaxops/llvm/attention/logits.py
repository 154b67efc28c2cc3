"""What happens to the product of a query and a key, whichever of the two runs along the lanes."""

import math
from typing import NamedTuple

from jaxops.llvm.attention import functions
from jaxops.llvm.attention.sequence import Sequence
from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span
from jaxops.llvm.codegen.elementary import log, softmax_exp, tanh
from jaxops.llvm.codegen.values import Index, Value, constant, maximum, minimum, where
from jaxops.numerics import dropout

HIDDEN = -math.inf


class Pairs(NamedTuple):
    """Positions in a sequence. Each is a scalar or a vector."""

    head: Value
    time: Value
    key: Value


def has_terms(sequence: Sequence) -> bool:
    """Tells whether any pair may have a term, even where no range, page or block hides one."""
    options = sequence.options
    masks = options.mask_mod is not None and "blocks" not in sequence
    return masks or options.bias_mod is not None or "bias" in sequence or "mask" in sequence


def given_term(sequence: Sequence, head: Index, time: Index, keys: Span | Value) -> Value:
    """Returns the bias of one query, or HIDDEN where the mask is false."""

    def load(name: str) -> Value:
        row = sequence[name].broadcast_at(head, time)
        if row.traced_shape == (1,):
            return row[0]
        return row[keys] if isinstance(keys, Span) else row.broadcast_at(keys).item()

    term = load("bias").astype("float32") if "bias" in sequence else constant(0)
    return where(load("mask"), term, HIDDEN) if "mask" in sequence else term


def full_term(sequence: Sequence, pairs: Pairs, visible: Value, given: Value) -> Value:
    """Returns what is added to the capped product, or HIDDEN."""
    options = sequence.options
    if options.mask_mod is not None:
        visible &= functions.run(options.mask_mod, *mod_inputs(sequence, "mask", pairs))
    if options.bias_mod is not None:
        visible &= given != HIDDEN
        given += functions.run(options.bias_mod, *mod_inputs(sequence, "bias", pairs))
    return where(visible, given, HIDDEN)


def mod_inputs(
    sequence: Sequence, name: str, pairs: Pairs, *score: Value
) -> tuple[list[Buffer], list[Value]]:
    """Returns the arrays and the scalars of the "mask", "bias" or "score" function."""
    count = len(getattr(sequence.options, f"{name}_mod").jaxpr.constvars)
    batch, head, offset = (_of_head(sequence[f"indices.{i}"], pairs.head) for i in range(3))
    scalars = [*score, batch, head, offset + pairs.time.astype("int32"), pairs.key.astype("int32")]
    return [sequence[f"{name}_arrays.{i}"] for i in range(count)], scalars


def _of_head(x: Buffer, head: Value) -> Value:
    return x[0] if x.traced_shape[0] == 1 else x[head]


def capped(sequence: Sequence, product: Value) -> Value:
    cap = sequence.options.soft_cap
    return product if cap is None else cap * tanh(product * (1 / cap))


def scored(sequence: Sequence, pairs: Pairs, x: Value, term: Value | None) -> Value:
    """Returns the logit, given the capped product. That of a hidden pair may hold anything."""
    x = x if term is None else x + term
    if (mod := sequence.options.score_mod) is not None:
        x = functions.run(mod, *mod_inputs(sequence, "score", pairs, x))
    return x if term is None else where(term == HIDDEN, HIDDEN, x)


def dropped(sequence: Sequence, pairs: Pairs, x: Value) -> Value:
    """Zeroes what dropout drops, and rescales the rest."""
    if "dropout_seeds" not in sequence:
        return x
    seeds, rate = sequence["dropout_seeds"].broadcast_at(pairs.head), sequence.options.dropout_rate
    time, key = pairs.time.astype("uint32"), pairs.key.astype("uint32")
    return where(dropout.is_kept(seeds[0], seeds[1], time, key, rate), x * (1 / (1 - rate)), 0)


def finite_top(top: Value) -> Value:
    """Returns what to subtract from logits whose largest is `top`."""
    return where(top == HIDDEN, 0, top)


def share(x: Value, top: Value) -> Value:
    """Returns exp(x - top) for x <= top, also if both are infinite."""
    return where(x == top, 1, softmax_exp(minimum(0, x - top)))


def sink(sequence: Sequence, head: Value) -> Value:
    return _of_head(sequence["sinks"], head)


def finish(sequence: Sequence, head: Value, top: Value, total: Value) -> tuple[Value, Value]:
    """Returns the factor for a row's weighted sum, and its log-sum-exp, with its sink."""
    empty, own = total == 0, constant(1)
    if "sinks" in sequence:
        peak = maximum(top, logit := sink(sequence, head))
        own = share(top, peak)
        top, total = peak, total * own + share(logit, peak)
    return where(empty, 0, own / total), top + log(total)
