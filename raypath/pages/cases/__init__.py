"""Case pages, with a module for each sort of evidence."""
