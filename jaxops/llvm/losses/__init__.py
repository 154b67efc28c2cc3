"""Cross-entropy: `logits` takes them as they are, and `products` makes them a tile at a time."""
