"""Models that are not neural networks."""
