"""Inputs of `kind: report`."""
