"""Arithmetic that the implementations of an op share."""
