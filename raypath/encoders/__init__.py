"""Frozen networks that turn tiles and passages into vectors."""
