"""What each op means: its documentation, validation, canonical form and implementations."""
