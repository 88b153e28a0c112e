"""Checks of the prepared inputs for what could make a score misleading."""
