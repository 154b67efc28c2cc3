"""Matmuls that read a weight once, where it lies and in its own dtype."""
