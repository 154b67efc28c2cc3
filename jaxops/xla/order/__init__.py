"""Sorting and selecting on ranks: integers that are in the order of the values.

XLA:CPU has a fast sort for one array of integers, and a fast top-k for a float32 matrix. Anything
else calls a compiled comparator for each pair.
"""
