"""Whole-slide files to tiles of a stated physical size."""
