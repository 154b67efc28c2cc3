"""Programs that use jaxops. What they import is in `lm` and `speech`."""
