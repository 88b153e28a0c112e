"""Tells tissue from glass, pen and blur."""
