"""Reads TIFF and the slide formats that are built on it."""
