"""The attention family. `canonical` is the one form that all of its members reduce to."""
