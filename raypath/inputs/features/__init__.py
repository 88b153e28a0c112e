"""Inputs of `kind: features`."""
