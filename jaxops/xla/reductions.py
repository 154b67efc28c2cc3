"""Reductions tuned for XLA."""

from typing import Any

from jax import Array


def improves_on_formula(x: Array, where: Array | None, **options: Any) -> bool:
    """Tells whether `forward` serves this call."""
    return False


def forward(x: Array, where: Array | None, **options: Any) -> tuple[Array, ...]:
    """Serves no call yet."""
    raise NotImplementedError
