"""The attention ops. `canonical` defines the common form that they all reduce to."""
