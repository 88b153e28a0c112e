"""Models made of other models: `stack` and `ensemble`."""
