"""Mosaic GPU kernels on canonical shapes. Call them through `jaxops`."""
