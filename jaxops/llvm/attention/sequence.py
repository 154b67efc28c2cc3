"""One sequence's part of a call, in one layout, whether its keys lie in order or in pages."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span
from jaxops.llvm.codegen.values import Index, Value, clip, constant, index, minimum
from jaxops.numerics.mods import Mod

# Loads a part of one row, in float32.
Row: TypeAlias = Callable[[Span], Value]
# The indices of a key before its head: its position, or its page and its row there.
Place: TypeAlias = tuple[Value, ...]

_VECTORS = ("query", "key", "value", "out", "d_out", "d_query", "d_key", "d_value")
_BY_TIME_AND_HEAD = (*_VECTORS, "key_scale", "value_scale", "lse", "d_lse", "d_scale")
_BY_QUERY = ("query", "out", "lse", "key_start", "key_end")


class Options(NamedTuple):
    """The static options of a call, as `xla.attention.problem.Problem` defines them.

    Attributes:
        paired: whether products take pairs of bfloat16 numbers.
    """

    scale: float
    soft_cap: float | None
    paired: bool
    heads_first: bool = False
    dropout_rate: float = 0.0
    mask_mod: Mod | None = None
    bias_mod: Mod | None = None
    score_mod: Mod | None = None
    block_size: int = 1


@dataclasses.dataclass(frozen=True)
class Sequence:
    """The buffers have no batch axes, and time comes before heads.

    With a "page_table" among them, keys, values and their scales are pools of pages.
    """

    options: Options
    buffers: Mapping[str, Buffer]

    def __getitem__(self, name: str) -> Buffer:
        return self.buffers[name]

    def __contains__(self, name: str) -> bool:
        return name in self.buffers

    @property
    def queries(self) -> Index:
        return self["query"].shape[0]

    @property
    def keys(self) -> Index:
        if "page_table" in self:
            return self["page_table"].shape[0] * self["key"].shape[1]
        return self["key"].shape[0]

    @property
    def key_heads(self) -> int:
        return self["key"].traced_shape[-2]

    @property
    def group(self) -> int:
        """The number of query heads to a key head."""
        return self["query"].traced_shape[-2] // self.key_heads

    def size(self, name: str) -> int:
        """Returns the number of features."""
        return self[name].traced_shape[-1]

    def scale(self) -> Value:
        static = constant(self.options.scale)
        return static * self["traced_scale"][0] if "traced_scale" in self else static

    def key_range(self, time: Value) -> tuple[Value, Value]:
        """Returns a query's first key and the end of its keys, which lie within the sequence."""
        last = index(self.keys).astype("int32")
        start, end = (self[name].broadcast_at(time).item() for name in ("key_start", "key_end"))
        return clip(start, 0, last), clip(end, 0, last)

    def is_stored(self, key: Value) -> Value:
        """Tells whether a key's page is in the pool."""
        return self._page(key).astype("uint64") < index(self["key"].shape[0]).astype("uint64")

    def _page(self, key: Value) -> Value:
        return index(self["page_table"].broadcast_at(self._split(key)[0]).item())

    def _split(self, key: Value) -> tuple[Value, Value]:
        key, size = key.astype("uint32"), self["key"].shape[1]  # Without a sign, it divides faster.
        return index(key // size), index(key % size)

    def place(self, key: Value) -> Place:
        """Returns where a key lies. Any position from 0 on gives a place that can be read."""
        last = self["key"].shape[0] - 1
        if "page_table" not in self:
            return (minimum(key, last),)
        return clip(self._page(key), 0, last), self._split(key)[1]

    def scales(self, name: str, place: Place) -> Buffer | None:
        """Returns the scales of a "key" or a "value" by head, of which there may be one."""
        scales = self.buffers.get(f"{name}_scale")
        return None if scales is None else scales.broadcast_at(*place)

    def stored(self, name: str, place: Place, head: Index) -> Row:
        """Returns a "key" or a "value" without its scale."""
        row = self[name].at(*place, head)
        return lambda span: row[span].astype("float32")

    def cached(self, name: str, key: Value, head: Index) -> Row:
        """Returns a true "key" or "value"."""
        place = self.place(key)
        row, scales = self.stored(name, place, head), self.scales(name, place)
        if scales is None:
            return row
        scale = scales.broadcast_at(head).item()
        return lambda span: row(span) * scale

    def prefetch(self, name: str, key: Value, head: Index) -> None:
        self[name].at(*self.place(key), head).prefetch(self.size(name))


def sequence_of(buffers: Mapping[str, Buffer], options: Options, number: Value) -> Sequence:
    """Returns the sequence that has this number, counting through all batch axes."""
    if "page_table" in buffers:
        return Sequence(options, _paged(buffers, number))
    batch: list[Value] = []
    for size in reversed(buffers["query"].shape[:-3]):
        batch, number = [number % size, *batch], number // size
    own = {}
    for name, x in buffers.items():
        if name != "parts":
            x = (x.specialized() if name in _VECTORS else x).broadcast_at(*batch)
            swapped = options.heads_first and name in _BY_TIME_AND_HEAD
            own[name] = x.transpose(1, 0) if swapped else x
    return Sequence(options, own)


def _paged(buffers: Mapping[str, Buffer], number: Value) -> dict[str, Buffer]:
    own = dict(buffers)
    own |= {name: own[name].specialized(3) for name in ("key", "value")}
    own |= {name: own[name].specialized() for name in ("query", "out")}
    own["page_table"] = own["page_table"].at(number)
    if "query_starts" not in own:
        return own | {name: own[name].broadcast_at(number) for name in _BY_QUERY}
    first, end = (index(own["query_starts"][number + i]) for i in range(2))
    return own | {name: own[name].part(first, end - first) for name in _BY_QUERY}
