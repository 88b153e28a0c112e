"""Raw files to a saved model's answers."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from raypath.explain.findings import Finding, with_answer
from raypath.inputs.gathering import Entry, gather
from raypath.inputs.spread import InProcess, Spread
from raypath.learning.patients import Patient
from raypath.models.bundle import SavedModel
from raypath.pipeline.new_cohort import NewCohort, given_name


@dataclass(frozen=True)
class Answer:
    """What a model says of a patient.

    Attributes:
        finding: Its probabilities, and those of any cells.
        trained_on: Whether the model was trained or validated on this id, or on one of these files.
        flags: The ways in which the patient is unlike the training patients.
        reasons: Why each input or file that was not used was not.
    """

    patient: Patient
    finding: Finding
    trained_on: bool
    flags: list[str]
    reasons: list[str]

    @property
    def probabilities(self) -> np.ndarray | None:
        """None if the patient has nothing usable."""
        return self.finding.probabilities

    def row(self, classes: Sequence[str]) -> dict[str, Any]:
        """A row of `predictions.csv`, less the label."""
        found = self.probabilities
        values = [math.nan] * len(classes) if found is None else found.tolist()
        return (
            {"patient": self.patient.id, "predicted": None if found is None else classes[int(found.argmax())]}
            | {f"p_{name}": value for name, value in zip(classes, values, strict=True)}
            | {"trained_on": self.trained_on, "flags": "; ".join(self.flags), "reason": "; ".join(self.reasons)}
        )


def answer(model: SavedModel, cohort: NewCohort, store: str, spread: Spread) -> tuple[list[Entry], list[Answer]]:
    """Prepares files under `store` as the model's own were, and gives the ledger and an answer per patient."""
    ledger, bags = gather(cohort.listings, cohort.labels, store, spread)
    patients = [Patient(patient, bags[patient], label) for patient, label in cohort.labels.items()]
    usable = [patient for patient in patients if patient.bags]
    # Starting workers costs more than scoring features does, but not more than running an image network.
    scoring = spread if model.card.settings.reads_pixels else InProcess()
    outcomes = scoring.encode("scoring", usable, lambda patient: patient, partial(_scorer, model))
    scored = {patient: (finding, flags) for patient, finding, flags in outcomes}
    entries = defaultdict(list)
    for entry in ledger:
        entries[entry.patient].append(entry)
    answers = []
    for patient in patients:
        finding, flags = scored.get(patient.id, (Finding(model.card.settings.name, model.card), []))
        trained_on = model.has_seen(patient.id) or model.has_seen_content(patient)
        answers.append(Answer(patient, finding, trained_on, flags, _reasons(model, entries[patient.id])))
    return ledger, answers


def _scorer(model: SavedModel, device: str) -> Callable[[Patient], tuple[str, Finding, list[str]]]:
    blank = Finding(model.card.settings.name, model.card)
    return lambda patient: (patient.id, with_answer(blank, model, patient, device), model.flags(patient))


def _reasons(model: SavedModel, entries: Sequence[Entry]) -> list[str]:
    listed = {entry.input for entry in entries}
    reasons = [f"{given_name(name)}: not listed" for name in model.card.recipes if name not in listed]
    reasons += [f"{given_name(entry.input)}: {entry.reason}" for entry in entries if entry.status != "done"]
    return list(dict.fromkeys(reasons))
