"""The plain `jax.numpy` formula of each op that has a faster implementation."""
