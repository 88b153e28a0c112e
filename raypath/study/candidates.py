"""The models that a study compares: those it asks for, their single-input forms, and the controls."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from raypath.study.cell_settings import CellSettings, MeanColourSettings
from raypath.study.model_settings import CombinationSettings, ControlSettings, ModelSettings


@dataclass(frozen=True)
class Candidate:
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

    @property
    def is_fused(self) -> bool:
        """Whether the study lists it, and it combines several inputs or modalities."""
        return self.role == "asked" and bool(self.settings.single_forms())

    def rivals(self, candidates: Sequence["Candidate"]) -> list[str]:
        """Returns the names of the models that a fused model must beat: its single forms, and all on one input."""
        others = [
            rival.name for rival in candidates if rival.role in ("asked", "single") and len(rival.settings.parts) == 1
        ]
        return list(dict.fromkeys([*self.singles, *others]))


def first_fused(candidates: Sequence[Candidate]) -> Candidate | None:
    """Returns the first fused model that the study lists, which is the model that the verdict is about."""
    return next((model for model in candidates if model.is_fused), None)


def fingerprint_of(model: ModelSettings) -> dict[str, Any]:
    """Returns the settings that decide a fitted model, which is all of them but names."""
    values = model.model_dump(mode="json", exclude={"name"})
    if isinstance(model, CombinationSettings):
        values["members"] = [fingerprint_of(member) for member in model.members]
    return values


def _with_forms(asked: Sequence[ModelSettings], *, adds_singles: bool) -> list[Candidate]:
    """Returns each asked model, followed by those of its single-input and misaligned forms that are not listed yet."""
    listed = list(asked)
    by_position: dict[int, list[Candidate]] = {}
    # A stack comes last, so that a form which it shares is named after the model that it really is.
    for position, model in sorted(enumerate(asked), key=lambda entry: entry[1].model == "stack"):
        singles, added = [], []
        for single in model.single_forms().values() if adds_singles else ():
            same_model = _find_equal(single, listed)
            if same_model is None:
                is_name_taken = any(entry.name == single.name for entry in listed)
                same_model = single.renamed(f"{model.name}-{single.name}") if is_name_taken else single
                listed.append(same_model)
                added.append(Candidate(same_model, "single"))
            singles.append(same_model.name)
        if isinstance(model, CellSettings):
            added += [Candidate(form, "misaligned", aligned=model.name) for form in model.misaligned_forms()]
        is_control = not model.inputs or model.model == "mean_colour"
        by_position[position] = [Candidate(model, "control" if is_control else "asked", tuple(singles)), *added]
    return [candidate for position in sorted(by_position) for candidate in by_position[position]]


def _find_equal(model: ModelSettings, entries: Sequence[ModelSettings]) -> ModelSettings | None:
    """Returns the first entry that differs from the model in names at most."""
    for entry in entries:
        if fingerprint_of(entry) == fingerprint_of(model):
            return entry
    return None


def _mean_colour_controls(asked: Sequence[ModelSettings]) -> list[Candidate]:
    """Returns a `mean_colour` control for each input that a cell network reads, unless the study lists it already."""
    cell_inputs = dict.fromkeys(
        leaf.inputs[0] for model in asked for leaf in model.leaves if isinstance(leaf, CellSettings)
    )
    controls = []
    for name in cell_inputs:
        if not any(model.model == "mean_colour" and name in model.inputs for model in asked):
            title = "mean_colour" if len(cell_inputs) == 1 else f"mean_colour-{name}"
            controls.append(Candidate(MeanColourSettings(model="mean_colour", name=title, inputs=(name,)), "control"))
    return controls


def make_candidates(asked: Sequence[ModelSettings], *, controls: bool, has_site: bool, inputs: int) -> list[Candidate]:
    """Returns the completed entries with their single-input forms, misaligned forms and controls.

    A form that two models share is listed once.
    """
    candidates = _with_forms(asked, adds_singles=controls)
    if controls:
        candidates += _mean_colour_controls(asked)
    listed = {model.model for model in asked}
    if "site_only" in listed and not has_site:
        raise ValueError("models: site_only needs the cohort's hospital column. Name it as `site`.")
    for control, applies in (("majority", True), ("site_only", has_site), ("presence_only", inputs > 1)):
        if controls and applies and control not in listed:
            candidates.append(Candidate(ControlSettings.model_validate({"model": control, "name": control}), "control"))
    name, count = Counter(candidate.name.lower() for candidate in candidates).most_common(1)[0]
    if count > 1:
        raise ValueError(f"models: two are called '{name}'. Give each its own `name`.")
    return candidates
