"""The base class of all settings, and suggestions for misspelt names."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

_MAX_LISTED_CHOICES = 30


def suggest(word: str, choices: list[str]) -> str:
    """Returns a sentence that suggests the choice nearest to a wrong word, or lists the choices if none is near."""
    by_lower_case = {name.lower(): name for name in choices}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    listed = ", ".join(choices[:_MAX_LISTED_CHOICES])
    if len(choices) > _MAX_LISTED_CHOICES:
        listed += ", …"
    return f"Choose from: {listed}."


class Strict(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            fields = list(cls.model_fields)
            unknown = [str(key) for key in given if key not in fields]
            if unknown:
                raise ValueError(" ".join(f"unknown key '{key}'. {suggest(key, fields)}" for key in unknown))
        return given
