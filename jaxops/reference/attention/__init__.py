"""The attention family as plain formulas."""
