"""Sorting and top-k on the CPU. A task is a row, whose keys it sorts with a bitonic network."""

from jaxops.llvm.order.rows import POSITIONS, VALUES

__all__ = ["POSITIONS", "VALUES"]
