"""Saves and loads fitted models."""
