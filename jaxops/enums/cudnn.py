"""cuDNN's enums."""

from typing import SupportsIndex

from jaxops.enums._base import UpstreamEnum


class _CudnnEnum(UpstreamEnum):
    @classmethod
    def string_for(cls, n: SupportsIndex) -> str:
        """Returns cuDNN's name for `n`, or "INVALID cudnn<enum>: <n>" for an unknown number."""
        try:
            return super().string_for(n)
        except ValueError:
            return f"INVALID cudnn{cls.__name__}: {cls._number(n)}"


class MultiHeadAttnWeightKind(_CudnnEnum):
    """`cudnnMultiHeadAttnWeightKind_t`: the eight kinds of weight in multi-head attention."""

    Q_WEIGHTS = 0
    K_WEIGHTS = 1
    V_WEIGHTS = 2
    O_WEIGHTS = 3
    Q_BIASES = 4
    K_BIASES = 5
    V_BIASES = 6
    O_BIASES = 7

    def _upstream_name(self) -> str:
        return f"CUDNN_MH_ATTN_{self.name}"


class ReduceTensorIndices(_CudnnEnum):
    """`cudnnReduceTensorIndices_t`: whether `reduce_tensor` also returns indices."""

    NO_INDICES = 0
    FLATTENED_INDICES = 1

    def _upstream_name(self) -> str:
        return f"CUDNN_REDUCE_TENSOR_{self.name}"


class ReduceTensorOp(_CudnnEnum):
    """`cudnnReduceTensorOp_t`: what `reduce_tensor` computes."""

    ADD = 0
    MUL = 1
    MIN = 2
    MAX = 3
    AMAX = 4
    AVG = 5
    NORM1 = 6
    NORM2 = 7
    MUL_NO_ZEROS = 8

    def _upstream_name(self) -> str:
        return f"CUDNN_REDUCE_TENSOR_{self.name}"


class NanPropagation(_CudnnEnum):
    """`cudnnNanPropagation_t`: whether a NaN wins a minimum or a maximum."""

    NOT_PROPAGATE_NAN = 0
    PROPAGATE_NAN = 1

    def _upstream_name(self) -> str:
        return f"CUDNN_{self.name}"
