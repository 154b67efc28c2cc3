import numpy as np
import pytest

import jaxops
from jaxops import enums

_PADDLE = """none vmul vadd vaddrelu vsub vscal vaddbias vrelu videntity vexp vsigmoid vtanh
    lstmctht lstmc1h1 gruh1 gruhtpart1 gruhtpart2 crfdecoding layernorm"""
_REDUCTIONS = "ADD MUL MIN MAX AMAX AVG NORM1 NORM2 MUL_NO_ZEROS"
UPSTREAM = {
    enums.MultiHeadAttnWeightKind: [
        f"CUDNN_MH_ATTN_{x}_{kind}" for kind in ("WEIGHTS", "BIASES") for x in "QKVO"
    ],
    enums.ReduceTensorIndices: [
        "CUDNN_REDUCE_TENSOR_NO_INDICES",
        "CUDNN_REDUCE_TENSOR_FLATTENED_INDICES",
    ],
    enums.ReduceTensorOp: [f"CUDNN_REDUCE_TENSOR_{op}" for op in _REDUCTIONS.split()],
    enums.NanPropagation: ["CUDNN_NOT_PROPAGATE_NAN", "CUDNN_PROPAGATE_NAN"],
    enums.OpReqType: ["kNullOp", "kWriteTo", "kWriteInplace", "kAddTo"],
    enums.KernelType: _PADDLE.split(),
    enums.DeviceType: ["kCpuDevice", "kCudaDevice"],
}


@pytest.mark.parametrize("enum", UPSTREAM)
def test_values_and_strings_are_upstreams(enum):
    assert [member.value for member in enum] == list(range(len(UPSTREAM[enum])))
    assert [enum.string_for(member.value) for member in enum] == UPSTREAM[enum]


@pytest.mark.parametrize("enum", UPSTREAM)
def test_every_spelling_parses(enum):
    for member, name in zip(enum, UPSTREAM[enum], strict=True):
        for value in (member, int(member), np.int8(member), name, name.swapcase()):
            assert enum.parse(value) is member
        assert enum.parse(member.name.title()) is member


@pytest.mark.parametrize(
    ("enum", "n", "text"),
    [
        (enums.MultiHeadAttnWeightKind, 9, "INVALID cudnnMultiHeadAttnWeightKind: 9"),
        (enums.ReduceTensorIndices, 2, "INVALID cudnnReduceTensorIndices: 2"),
        (enums.ReduceTensorOp, -1, "INVALID cudnnReduceTensorOp: -1"),
        (enums.NanPropagation, 7, "INVALID cudnnNanPropagation: 7"),
    ],
)
def test_cudnn_names_an_invalid_number(enum, n, text):
    assert enum.string_for(n) == text


@pytest.mark.parametrize("enum", [enums.OpReqType, enums.KernelType, enums.DeviceType])
def test_the_others_refuse_an_invalid_number(enum):
    with pytest.raises(ValueError, match="expected one of"):
        enum.string_for(99)


@pytest.mark.parametrize("value", [1.0, None, True, enums.ReduceTensorOp.MUL])
def test_parse_refuses_other_types(value):
    with pytest.raises(TypeError, match="expected a OpReqType"):
        enums.OpReqType.parse(value)


@pytest.mark.parametrize("value", [4, "append"])
def test_parse_lists_the_members(value):
    with pytest.raises(ValueError, match="'add_to'"):
        enums.OpReqType.parse(value)


@pytest.mark.parametrize("name", ["relu", "identity", "exp", "sigmoid", "tanh"])
def test_to_kernel_type_reads_activations(name):
    for spelling in (name, name.upper(), f"v{name}", f"V{name.title()}"):
        assert jaxops.to_kernel_type(spelling) is enums.KernelType[f"V{name.upper()}"]


def test_to_kernel_type_knows_nothing_else():
    assert jaxops.to_kernel_type("") is enums.KernelType.VIDENTITY
    for name in ("vmul", "gelu", "v", "vvrelu"):
        with pytest.raises(ValueError, match="expected relu"):
            jaxops.to_kernel_type(name)
