"""Fast, exact operators for JAX."""
