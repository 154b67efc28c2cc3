"""The attention family in plain JAX, for any device and for export."""
