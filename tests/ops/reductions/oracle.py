"""The reductions in NumPy and float64, and the shapes on which to try them."""

import numpy as np

# (shape, axis). All but the first are large enough for a kernel.
LAYOUTS = {
    "small": ((3, 4, 5), (0, 2)),
    "rows_of_whole_vectors": ((9, 512), 1),
    "ragged_rows": ((7, 1031), -1),
    "long_rows": ((2, 33001), 1),
    "short_rows": ((500, 11), 1),
    "narrow_columns": ((500, 10), 0),
    "columns": ((203, 37), 0),
    "columns_a_page_apart": ((32, 512), 0),
    "middle": ((3, 101, 17), 1),
    "apart": ((19, 3, 1, 83), (3, 0)),
    "wide_columns": ((40, 50001), 0),
    "all": ((67, 71), None),
}


def rows(x, axis):
    """Returns `x` with the reduced axes moved to the end and merged, in row-major order."""
    x = np.asarray(x)
    axes = range(x.ndim) if axis is None else sorted(a % x.ndim for a in np.atleast_1d(axis))
    kept = [n for a, n in enumerate(x.shape) if a not in axes]
    return np.moveaxis(x, list(axes), range(len(kept), x.ndim)).reshape(*kept, -1)


def winners(x, axis, largest, where=True, identity=None):
    """Returns each slice's winning value and index, by a search among the elements that count."""
    values, mask = rows(x, axis), rows(np.broadcast_to(where, x.shape), axis)
    if identity is None:
        identity = -np.inf if largest else np.inf
    best, found = np.empty(values.shape[:-1], values.dtype), np.full(values.shape[:-1], -1)
    for at in np.ndindex(found.shape):
        (present,) = np.nonzero(mask[at])
        if present.size:
            found[at] = present[(np.argmax if largest else np.argmin)(values[at][present])]
        best[at] = values[at][found[at]] if present.size else identity
    return best, found
