"""Inputs of `kind: scans`."""
