"""A small language for vector kernels, its compiler, and the call from XLA. It knows no op.

docs/cpu-kernels.md has a worked example.
"""
