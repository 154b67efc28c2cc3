"""Kaldi's enum of devices."""

from jaxops.enums._base import UpstreamEnum


class DeviceType(UpstreamEnum):
    """Where a kernel runs: Kaldi's `kCpuDevice` and `kCudaDevice`, or "cpu" and "cuda"."""

    CPU_DEVICE = 0
    CUDA_DEVICE = 1
    CPU = CPU_DEVICE
    CUDA = CUDA_DEVICE

    def _upstream_name(self) -> str:
        return self._k_name()

    def _names(self) -> tuple[str, ...]:
        return (*super()._names(), self.name.removesuffix("_DEVICE"))
