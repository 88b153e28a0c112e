"""Inputs of `kind: slide`."""
