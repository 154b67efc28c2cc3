"""Reductions over any set of axes. All of them go through `canonical.reduce`."""
