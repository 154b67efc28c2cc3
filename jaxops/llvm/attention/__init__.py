"""Attention on the CPU: `forward` and `backward` for many queries, and `decode` for few."""
