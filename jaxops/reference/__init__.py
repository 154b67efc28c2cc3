"""The obvious `jax.numpy` formula of each op that has a faster form."""
