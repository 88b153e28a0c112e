"""Tables, manifests, split files and folders to a cohort table."""
