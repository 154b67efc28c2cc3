"""Dispatch, autodiff, array conversion and sharding, each written once for every op."""
