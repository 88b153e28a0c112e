"""Inputs of `kind: image`."""
