"""A linear-chain CRF on the CPU. A task walks whole sequences, with the tags in its lanes."""

from jaxops.llvm.crf.summed_paths import MARGINALS, SUMMED_PATHS
from jaxops.llvm.crf.viterbi import BEST_PATH, TRELLIS

__all__ = ["BEST_PATH", "MARGINALS", "SUMMED_PATHS", "TRELLIS"]
