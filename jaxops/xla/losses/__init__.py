"""Cross-entropy. `logits` takes given logits, and `products` computes them a tile at a time."""
