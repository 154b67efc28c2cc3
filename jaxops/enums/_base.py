"""How every enum reads a value and spells a member."""

import enum
import operator
from typing import Self, SupportsIndex


class UpstreamEnum(enum.IntEnum):
    """An `IntEnum` whose members also answer to the names that they have upstream."""

    @classmethod
    def parse(cls, value: SupportsIndex | str) -> Self:
        """Returns the member given as itself, its integer, or its short or upstream name.

        Case is ignored.

        Raises:
            TypeError: for any other kind of value, such as a member of another enum.
            ValueError: for a number or a name that no member has.

        Example:
            >>> jaxops.enums.OpReqType.parse("kAddTo")
            <OpReqType.ADD_TO: 3>
        """
        wanted = value.lower() if isinstance(value, str) else cls._number(value)
        for member in cls:
            if wanted in (member.value, *(name.lower() for name in member._names())):
                return member
        choices = ", ".join(f"{member.name.lower()!r} ({member.value})" for member in cls)
        raise ValueError(f"{value!r} is no {cls.__name__}; expected one of {choices}")

    @classmethod
    def string_for(cls, n: SupportsIndex) -> str:
        """Returns upstream's spelling of the member numbered `n`.

        For an unknown number the cuDNN enums return a string that starts with "INVALID", and the
        others raise `ValueError`.

        Example:
            >>> jaxops.enums.OpReqType.string_for(3)
            'kAddTo'
        """
        return cls.parse(cls._number(n))._upstream_name()

    @classmethod
    def _number(cls, value: SupportsIndex) -> int:
        # These two are integers to Python, but their number would pick a member by accident.
        if isinstance(value, cls) or not isinstance(value, bool | enum.Enum):
            try:
                return operator.index(value)
            except TypeError:
                pass
        raise TypeError(
            f"expected a {cls.__name__}, got {value!r}; "
            f"pass a member such as {cls.__name__}.{next(iter(cls)).name}, or its integer"
        )

    def _upstream_name(self) -> str:
        raise NotImplementedError

    def _names(self) -> tuple[str, ...]:
        return self.name, self._upstream_name()

    def _k_name(self) -> str:
        """Spells ADD_TO as kAddTo, the C++ convention for constants."""
        return "k" + self.name.title().replace("_", "")
