"""The computations over a CRF's paths, each with its implementations."""

import importlib
from typing import Any

from jaxops.core.op import Layout, Op, Saving
from jaxops.reference import crf as reference
from jaxops.xla.crf import marginals, summed_paths


def _layout(marginals: bool = False, count: int | None = None, saving: bool = False) -> Layout:
    scores, steps = ("batch", None, None), ("batch", None)
    shared = {"transitions": (None, None), "start": (None,), "end": (None,)}
    outputs = [scores] if marginals else [steps, ("batch",)] if count is None else [scores, steps]
    return {"emissions": scores, "valid": steps, **shared}, outputs + [
        (None, "batch", None)
    ] * saving


def _kernels() -> Any:
    return importlib.import_module("jaxops.llvm.crf")


BEST_PATH = Op(reference.best_path, _layout, {"llvm": lambda: _kernels().BEST_PATH})
SUMMED_PATHS = Op(
    reference.summed_paths,
    _layout,
    {"llvm": lambda: _kernels().SUMMED_PATHS, "xla": summed_paths.PASSES},
    saving=Saving({"saving": True}, lambda outputs: outputs[:2]),
)
MARGINALS = Op(
    reference.summed_paths, _layout, {"llvm": lambda: _kernels().MARGINALS, "xla": marginals.PASSES}
)
# The forward half of Viterbi's algorithm, for Paddle's `crfdecoding`.
TRELLIS = Op(
    reference.trellis,
    lambda: (_layout()[0], [("batch", None, None)] * 2),
    {"llvm": lambda: _kernels().TRELLIS},
)
BEST_PATHS = Op(reference.best_paths, _layout)
