"""The output folder, and the tables that are written to it."""
