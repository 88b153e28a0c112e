"""The models that a study compares: those it asks for, their single-input forms, and the controls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from raypath.study.model_settings import ControlSettings, ModelSettings


@dataclass(frozen=True)
class Contender:
    """One row of the comparison.

    Attributes:
        settings: Completed.
        role: Why it is there.
        singles: The names of its single-input forms.
        by_fold: Other settings for each fold, where a sweep chose them.
    """

    settings: ModelSettings
    role: Literal["asked", "single", "control"]
    singles: tuple[str, ...] = ()
    by_fold: Mapping[str, ModelSettings] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.settings.name


def essence(model: ModelSettings) -> dict[str, Any]:
    """What decides a fitted model, which is all but names."""
    members = {"members": [essence(member) for member in model.members]} if model.model == "ensemble" else {}
    return model.model_dump(mode="json", exclude={"name"}) | members


def renamed(model: ModelSettings, name: str) -> ModelSettings:
    """The same model under another name."""
    return model.model_copy(update={"name": name})


def make_lineup(asked: Sequence[ModelSettings], *, controls: bool, has_site: bool) -> list[Contender]:
    """Adds what is missing to completed entries. A form that two models share is listed once."""
    known = list(asked)
    lineup = []
    for model in asked:
        singles, added = [], []
        for name in model.inputs if controls and len(model.inputs) > 1 else ():
            single = renamed(model.on({name: name}), f"{model.name}-{name}")
            twin = next((other for other in known if essence(other) == essence(single)), None)
            if twin is None:
                known.append(single)
                added.append(Contender(single, "single"))
            singles.append((twin or single).name)
        lineup += [Contender(model, "asked" if model.inputs else "control", tuple(singles)), *added]

    listed = {model.model for model in asked}
    if "site_only" in listed and not has_site:
        raise ValueError("models: site_only needs the cohort's hospital column. Name it as `site`.")
    for control, applies in (("majority", controls), ("site_only", controls and has_site)):
        if applies and control not in listed:
            lineup.append(Contender(ControlSettings.model_validate({"model": control, "name": control}), "control"))
    name, count = Counter(contender.name.lower() for contender in lineup).most_common(1)[0]
    if count > 1:
        raise ValueError(f"models: two are called '{name}'. Give each its own `name`.")
    return lineup
