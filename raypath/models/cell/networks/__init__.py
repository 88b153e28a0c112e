"""The architectures of the cell models."""
