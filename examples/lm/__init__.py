"""Language models: their networks, checkpoints, serving and training."""
