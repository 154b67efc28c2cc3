"""The public ops: their documentation, validation, canonical form and implementations."""
