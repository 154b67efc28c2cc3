"""The "xla" implementations: plain JAX, arranged so that XLA compiles it well."""
