"""Turns fits into scores, comparisons and the verdict."""
