"""The models that a study compares: those it asks for, their single-input forms, and the controls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from raypath.study.cell_settings import CellSettings, MeanColourSettings
from raypath.study.model_settings import ControlSettings, ModelSettings


@dataclass(frozen=True)
class Contender:
    """One row of the comparison.

    Attributes:
        settings: Completed.
        role: Why it is there.
        singles: The names of its single-input forms.
        by_fold: Other settings for each fold, where a sweep chose them.
        aligned: The name of the model that it is a misaligned form of.
    """

    settings: ModelSettings
    role: Literal["asked", "single", "misaligned", "control"]
    singles: tuple[str, ...] = ()
    by_fold: Mapping[str, ModelSettings] = field(default_factory=dict)
    aligned: str = ""

    @property
    def name(self) -> str:
        return self.settings.name


def essence(model: ModelSettings) -> dict[str, Any]:
    """What decides a fitted model, which is all but names."""
    members = {"members": [essence(member) for member in model.members]} if model.model == "ensemble" else {}
    return model.model_dump(mode="json", exclude={"name"}) | members


def make_lineup(asked: Sequence[ModelSettings], *, controls: bool, has_site: bool) -> list[Contender]:
    """Adds what is missing to completed entries. A form that two models share is listed once."""
    known = list(asked)
    lineup = []
    for model in asked:
        singles, added = [], []
        for single in model.single_forms().values() if controls else ():
            twin = next((other for other in known if essence(other) == essence(single)), None)
            if twin is None:
                is_taken = any(other.name == single.name for other in known)
                known.append(twin := single.renamed(f"{model.name}-{single.name}") if is_taken else single)
                added.append(Contender(twin, "single"))
            singles.append(twin.name)
        if isinstance(model, CellSettings):
            added += [Contender(form, "misaligned", aligned=model.name) for form in model.misaligned_forms()]
        is_control = not model.inputs or model.model == "mean_colour"
        lineup += [Contender(model, "control" if is_control else "asked", tuple(singles)), *added]

    cell_inputs = dict.fromkeys(
        leaf.inputs[0] for model in asked for leaf in model.leaves if isinstance(leaf, CellSettings)
    )
    for name in cell_inputs if controls else ():
        if not any(model.model == "mean_colour" and name in model.inputs for model in asked):
            title = "mean_colour" if len(cell_inputs) == 1 else f"mean_colour-{name}"
            lineup.append(Contender(MeanColourSettings(model="mean_colour", name=title, inputs=(name,)), "control"))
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
