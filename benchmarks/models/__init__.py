"""Benchmarks of aggregators and training."""
