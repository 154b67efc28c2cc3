"""The skeleton of every kernel that reduces or normalizes slices, along any axes.

A kernel is a `Program`: a few passes over a block of slices, which stays in cache between them.
`plan` cuts the work, `block` writes the passes, `combiners` reduce, and `call` runs it from JAX.
"""
