"""Checks settings whose class depends on a registered name, as an entry of `models` does on its `model`."""

from collections.abc import Callable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationInfo
from pydantic_core import PydanticKnownError

from raypath.strict import Strict


def validate_by_name(entry: Any, key: str, class_for: Callable[[str], type[Strict]], info: ValidationInfo) -> Strict:
    """An entry as an instance of the class that `class_for` gives for its `key`.

    Errors have the form that a pydantic discriminated union gives them, with the name as a step of their location.
    """
    if isinstance(entry, Strict):
        return entry
    if not isinstance(entry, dict):
        raise PydanticKnownError("dict_type")
    if key not in entry:
        raise PydanticKnownError("union_tag_not_found", {"discriminator": f"'{key}'"})
    name = str(entry[key])
    return _by_name(class_for(name)).validate_python({name: entry}, context=info.context)[name]


@cache
def _by_name(settings_class: Any) -> TypeAdapter:
    """Returns a validator of `{name: settings}`, which puts the name into the location of errors."""
    return TypeAdapter(dict[str, settings_class])
