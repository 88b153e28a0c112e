"""Brings a model that was saved in an earlier format up to date, so that it predicts as it did."""

from typing import Any

import numpy as np

from raypath.storage.files import Arrays

MODEL_FORMAT = 2

# By input kind: the settings that format 1 did not have, with the values that prepare files as it did.
_FORMAT_1_PREPARATION: dict[str, dict[str, Any]] = {
    "slide": {"tissue": "h_and_e", "min_focus": 0, "scenes": "first"},
    "report": {"keep_tables": False},
}


def migrated_card(card: dict[str, Any]) -> dict[str, Any]:
    """The content of a `model.json`, with the settings spelled out whose defaults have changed since."""
    if card["format"] == 1:
        recipes = {name: _with_format_1_preparation(recipe) for name, recipe in card["recipes"].items()}
        card = card | {"format": 2, "settings": _with_published_pooling(card["settings"]), "recipes": recipes}
    return card


def migrated_state(state: Arrays, saved_format: int, settings: dict[str, Any]) -> Arrays:
    """A model's fitted arrays, given the format and the settings in its `model.json`."""
    state = dict(state)
    if saved_format == 1:
        for prefix in _prefixes(settings):
            classes = len(state[f"{prefix}prior"])
            state[f"{prefix}offset_patterns"] = np.zeros(0, np.int64)
            state[f"{prefix}offsets"] = np.zeros((0, classes))
            if prefix:  # format 1 stored each member's temperature, but an ensemble did not apply it
                state[f"{prefix}temperature"] = np.array(1.0)
    return state


def _prefixes(settings: dict[str, Any], prefix: str = "") -> list[str]:
    """What the names of a model's arrays begin with, and those of its members at any depth."""
    prefixes = [prefix]
    for position, member in enumerate(settings.get("members", ())):
        prefixes += _prefixes(member, f"{prefix}{position}/")
    return prefixes


def _with_format_1_preparation(recipe: dict[str, Any]) -> dict[str, Any]:
    """Returns the recipe with the settings and flags that format 1 lacked, set to make the same bags as it did."""
    settings = recipe["settings"]
    if settings["kind"] == "image":
        recipe = recipe | {"scales_each_image": True}
    if settings["kind"] == "features":
        recipe = recipe | {"top_coords_only": True}
    return recipe | {"settings": _FORMAT_1_PREPARATION.get(settings["kind"], {}) | settings}


def _with_published_pooling(settings: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had only the published forms of DSMIL and max-MIL."""
    if "members" in settings:
        return settings | {"members": [_with_published_pooling(member) for member in settings["members"]]}
    if {"dsmil", "max_mil"} & set(settings.get("aggregator", {}).values()):
        return {"max_pooling": "published"} | settings
    return settings
