"""Lowerings tuned for XLA."""
