"""Paged calls that reach each branch of the kernel."""

import functools

from tests.ops.attention.paging import PER_VECTOR, Case

_half = functools.partial(Case, dtype="bfloat16", heads=(2, 1), sizes=(64, 64))
_int8 = functools.partial(_half, stored="int8", scale_shape=PER_VECTOR)

CASES = {
    "decode": _half((530, 0, 17), heads=(6, 2), sizes=(128, 128)),
    "packed": _half((150, 70, 9, 3), (70, 1, 0, 3), padding=(1, 2), heads=(3, 1), sinks=True),
    "window": _half(
        (200, 41), 40, page=48, dtype="float16", options={"local_window_size": (70, 0)}
    ),
    "not_causal": _half(
        (90, 5),
        (7, 5),
        page=128,
        sizes=(80, 48),
        options={"is_causal": False, "logits_soft_cap": 3},
    ),
    "missing_pages": _half((200, 20), missing=((0, 4, -1), (0, 8, 999), (1, 0, -7), (1, 1, 999))),
    "small_pages": _half((75, 9), page=3, heads=(1, 1), missing=((0, 4, -1),)),
    "int8": _int8((150, 70), (40, 1), heads=(4, 2), sizes=(128, 128)),
    "int8_float16": _int8((150, 3), dtype="float16", sizes=(96, 32)),
    "int8_unswizzled": _int8((100, 3), sizes=(48, 16)),
    "float8": _int8((130, 64), stored="float8_e4m3fn", scale_shape=(None,), heads=(2, 2)),
    "float8_unscaled": _half((70,), 3, stored="float8_e5m2", dtype="float16", sizes=(256, 256)),
}
