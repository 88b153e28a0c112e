"""Runs work on Ray. No other package imports Ray."""
