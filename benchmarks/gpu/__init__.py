"""Benchmarks of the Pallas kernels on an NVIDIA GPU: `python -m benchmarks.gpu`."""
