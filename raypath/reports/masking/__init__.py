"""Removes the diagnosis from a report's text."""
