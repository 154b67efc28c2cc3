"""MXNet's enums."""

from jaxops.enums._base import UpstreamEnum


class OpReqType(UpstreamEnum):
    """What an operator does with its output buffer: leave it, overwrite it, or add to it."""

    NULL_OP = 0
    WRITE_TO = 1
    WRITE_INPLACE = 2
    ADD_TO = 3

    def _upstream_name(self) -> str:
        return self._k_name()
