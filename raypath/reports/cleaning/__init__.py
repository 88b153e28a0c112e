"""Turns a report's lines into clean text without identifiers."""
