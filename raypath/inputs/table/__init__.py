"""Inputs of `kind: table`."""
