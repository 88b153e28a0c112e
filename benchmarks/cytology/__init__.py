"""Benchmarks of cytology and registration."""
