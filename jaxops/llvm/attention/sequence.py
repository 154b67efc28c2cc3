"""One sequence's part of a call, in one layout, whether its keys lie in order or in pages."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.control import Span
from jaxops.llvm.codegen.values import Index, Value, clip, constant, index
from jaxops.numerics.mods import Mod

# Loads a part of one row, in float32.
Row: TypeAlias = Callable[[Span], Value]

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
        return self["key"].shape[0] if "page_table" not in self else self._room

    @property
    def _room(self) -> Index:
        return self["page_table"].shape[0] * self["key"].shape[1]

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
        return index(self["page_table"].broadcast_at(key // self["key"].shape[1]).item())

    def _place(self, key: Value) -> tuple[Value, ...]:
        if "page_table" not in self:
            return (key,)
        pages, size = self["key"].shape[:2]
        key = index(key).astype("uint64")  # Without a sign, division by 2**n is one shift.
        return clip(self._page(key), 0, pages - 1), index(key % size)

    def cached(self, name: str, key: Value, head: Index) -> Row:
        """Returns a true "key" or "value". Any position from 0 on can be read."""
        place = self._place(key)
        row = self[name].broadcast_at(*place).at(head)
        if f"{name}_scale" not in self:
            return row.__getitem__
        scale = self[f"{name}_scale"].broadcast_at(*place, head).item()
        return lambda span: row[span].astype("float32") * scale

    def prefetch(
        self, name: str, key: Value, head: Index, start: Index = 0, length: int = 0
    ) -> None:
        """Starts to load a row, or `length` of its features."""
        row = self[name].broadcast_at(*self._place(key)).at(head)
        row.part(start).prefetch(length or self.size(name))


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
