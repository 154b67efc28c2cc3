import inspect
import re
from pathlib import Path

import jax.numpy as jnp
import pytest

import jaxops
from jaxops.enums import KernelType
from jaxops.ports import kaldi, mxnet, paddle

NOT_OPS = {
    "create_block_mask",
    "explain",
    "get_kernel",
    "interpret_kernels",
    "list_kernels",
    "rope_frequencies",
    "to_kernel_type",
    "use_implementation",
}


def test_every_public_op_is_found_and_nothing_else():
    found = set()
    for module in (jaxops, kaldi, mxnet, paddle):
        for name in set(module.__all__) - NOT_OPS:
            if inspect.isfunction(op := getattr(module, name)):
                assert jaxops.get_kernel(name) is jaxops.get_kernel(name.upper()) is op
                found.add(name)
    assert jaxops.list_kernels() == sorted(found)


@pytest.mark.parametrize("kind", list(KernelType)[1:])
def test_kernel_types(kind):
    for name in (kind, int(kind), KernelType.string_for(kind), f"k{kind.name}"):
        assert jaxops.get_kernel(name) is getattr(paddle, kind.name.lower())


def test_paddles_aliases():
    assert jaxops.get_kernel("Sigmoid") is paddle.vsigmoid
    assert jaxops.get_kernel("") is paddle.videntity


def test_an_unknown_name_lists_the_nearest():
    with pytest.raises(ValueError, match=r"'sofmax'.*'softmax'"):
        jaxops.get_kernel("sofmax")
    with pytest.raises(ValueError, match="no kernel"):
        jaxops.get_kernel(KernelType.NONE)
    with pytest.raises(TypeError, match="KernelType"):
        jaxops.get_kernel(None)


def test_implementation_is_bound():
    x = jnp.ones((3, 4))
    softmax = jaxops.get_kernel("softmax", implementation="reference")
    assert jaxops.explain(softmax, x)[0].implementation == "reference"
    attention = jaxops.get_kernel("multi_head_attention", implementation="reference")
    choice = jaxops.explain(attention, jaxops.MultiHeadAttnWeights(2), x, x, x)[0]
    assert choice.implementation == "reference"


def test_an_op_with_one_implementation():
    assert jaxops.get_kernel("vmul", implementation="xla") is paddle.vmul
    with pytest.raises(ValueError, match="vmul has no implementation 'pallas'"):
        jaxops.get_kernel("vmul", implementation="pallas")
    with pytest.raises(ValueError, match="implementation must be one of"):
        jaxops.get_kernel("softmax", implementation="mkl")


def test_every_upstream_name_in_the_manual_is_found():
    page = (Path(__file__).parents[1] / "docs/porting.md").read_text()
    pairs = re.findall(r"^`(cudnn\w+)` is `jaxops\.(\w+)\(", page, re.MULTILINE)
    rows = re.findall(
        r"^\| (`[\w.]+`(?:, `\w+`)?) \| `-?(?:jaxops|mxnet|kaldi)\.(\w+)\(", page, re.MULTILINE
    )
    pairs += [(name.strip("`"), op) for names, op in rows for name in names.split(", ")]
    assert len(pairs) >= 17
    for upstream, ours in pairs:
        if upstream != "Pattern":
            assert jaxops.get_kernel(upstream) is jaxops.get_kernel(ours)
