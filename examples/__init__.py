"""Programs that use jaxops, and the models that they share."""
