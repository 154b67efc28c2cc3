"""The mean and variance of each slice from one read.

They are summed in float64, where no square of a float32 leaves the range. The terms are the
deviations from one of the slice's elements, so an offset costs no digits, and constants give 0.
"""

from jaxops.llvm.codegen.buffers import Buffer
from jaxops.llvm.codegen.values import Value, constant, maximum, where
from jaxops.llvm.rows import combiners
from jaxops.llvm.rows.block import Block, Elements
from jaxops.llvm.rows.combiners import State, product


def moments(block: Block, centered: bool) -> list[Buffer]:
    """Returns the count, the mean and the sum of squared deviations. Over nothing, all are 0.

    Unless they are `centered`, the mean counts as 0.
    """
    masked = block.has("where")
    pivots = []
    if centered:
        largest = masked and block.reduce(combiners.peak(), lambda at: [at["x"]])
        pivots = block.compute(_as_pivot, largest[0] if largest else block.sample())

    def term(at: Elements, *pivot: Value) -> State:
        d = at["x"].astype("float64")
        d = d - pivot[0] if centered else d
        return [product(d, d), *[d] * centered, *[constant(1)] * masked]

    def finish(squares: Value, *rest: Value) -> State:
        count = rest[centered] if masked else block.length.astype("float64")
        if not centered:
            return count, constant(0, "float64"), squares
        offset = rest[0] / maximum(count, 1)
        return count, rest[-1] + offset, maximum(0, squares - offset * rest[0])

    totals = block.reduce(combiners.sums(1 + centered + masked), term, *pivots)
    return block.compute(finish, *totals, *pivots)


def _as_pivot(x: Value) -> State:
    return [where(x == float("-inf"), 0, x).astype("float64")]


def merge_moments(a: State, b: State) -> State:
    """Joins the moments of two parts of a slice."""
    count, step = a[0] + b[0], b[1] - a[1]
    share = b[0] / maximum(count, 1)
    return count, a[1] + step * share, a[2] + b[2] + step * step * a[0] * share
