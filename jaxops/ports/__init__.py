"""The operators of MXNet, Paddle and Kaldi, under upstream's names and with its behaviour."""

from jaxops.ports import kaldi, mxnet, paddle

__all__ = ["kaldi", "mxnet", "paddle"]
