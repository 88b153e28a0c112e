"""Finding nuclei in brightfield scans, a region at a time."""
