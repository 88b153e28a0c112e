"""The base of every group of settings."""

from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator


def suggest(word: str, known: list[str]) -> str:
    """Names the known word nearest to a wrong one, or else the choices."""
    by_lower_case = {name.lower(): name for name in known}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean '{by_lower_case[nearest[0]]}'?"
    return f"Choose from: {', '.join(known[:30])}{', …' if len(known) > 30 else ''}."


class Strict(BaseModel):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        known = list(cls.model_fields)
        if isinstance(given, dict) and (unknown := [str(key) for key in given if key not in known]):
            raise ValueError(" ".join(f"unknown key '{key}'. {suggest(key, known)}" for key in unknown))
        return given
