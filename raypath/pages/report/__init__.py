"""The study report, with a module for each section."""
