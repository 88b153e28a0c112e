"""Reads report files into lines of text with their positions."""
