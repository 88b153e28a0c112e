"""Benchmarks of scores and statistics."""
