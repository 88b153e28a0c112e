"""Benchmarks of large studies."""
