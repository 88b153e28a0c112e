"""Report files to clean, masked text."""
