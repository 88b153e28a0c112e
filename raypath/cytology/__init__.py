"""Paired brightfield and fluorescence scans to aligned cells."""
