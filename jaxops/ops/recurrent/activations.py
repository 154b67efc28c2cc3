"""Reads the name of a cell's activation."""

from typing import Any

from jaxops.enums import KernelType
from jaxops.enums.paddle import ACTIVATION_NAMES
from jaxops.numerics.cells import ACTIVATIONS


def activation_name(value: Any, name: str) -> str:
    """Reads an activation in any of Paddle's spellings, and returns its key in `ACTIVATIONS`."""
    message = f"{name} must be one of {', '.join(map(repr, ACTIVATIONS))}, got {value!r}"
    alias = ACTIVATION_NAMES.get(value.lower()) if isinstance(value, str) else None
    try:
        key = KernelType.parse(alias or value).name.lower().removeprefix("v")
    except (TypeError, ValueError) as error:
        raise type(error)(message) from None
    if key not in ACTIVATIONS:
        raise ValueError(message)
    return key
