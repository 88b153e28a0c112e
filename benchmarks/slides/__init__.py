"""Benchmarks of reading slides."""
