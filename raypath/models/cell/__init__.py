"""Models that score single cells."""
