"""Turns paired brightfield and fluorescence scans into aligned cells."""
