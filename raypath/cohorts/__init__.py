"""Builds a cohort table from label tables, manifests, split files and folders."""
