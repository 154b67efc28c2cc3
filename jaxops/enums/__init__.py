"""The enums of cuDNN, MXNet, Paddle and Kaldi, with upstream's values and spellings."""

from jaxops.enums.cudnn import (
    MultiHeadAttnWeightKind,
    NanPropagation,
    ReduceTensorIndices,
    ReduceTensorOp,
)
from jaxops.enums.device import DeviceType
from jaxops.enums.mxnet import OpReqType
from jaxops.enums.paddle import KernelType, to_kernel_type

__all__ = [
    "DeviceType",
    "KernelType",
    "MultiHeadAttnWeightKind",
    "NanPropagation",
    "OpReqType",
    "ReduceTensorIndices",
    "ReduceTensorOp",
    "to_kernel_type",
]
