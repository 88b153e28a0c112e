"""Measurements on real and built data. Each module is a script."""
