"""The training loop for networks."""
