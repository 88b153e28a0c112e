"""Raw files to a saved model's answers."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from raypath.experiment.new_cohort import NewCohort
from raypath.explain.findings import Finding, with_answer
from raypath.inputs.executor import Executor, InProcess
from raypath.inputs.gathering import Entry, gather
from raypath.models.saving.saved_model import Card, SavedModel
from raypath.training.patients import Patient


@dataclass(frozen=True)
class Prediction:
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
        """`columns`, as the scripts stored in registered MLflow models ask for them."""
        return self.columns()

    def columns(self) -> dict[str, Any]:
        """A row of `predictions.csv`, less the target."""
        return (
            {"patient": self.patient.id}
            | self.finding.card.task.prediction_columns(self.probabilities)
            | {"trained_on": self.trained_on, "flags": "; ".join(self.flags), "reason": "; ".join(self.reasons)}
        )


def answer(
    model: SavedModel,
    cohort: NewCohort,
    store: str,
    executor: Executor,
    shown: Callable[[Sequence[Prediction]], Sequence[Prediction]] = lambda answers: (),
) -> tuple[list[Entry], list[Prediction]]:
    """Prepares files under `store` as the model's own were, and gives the ledger and an answer per patient.

    Scores of cells take a megabyte a patient, so only the answers that `shown` picks from any others keep theirs.
    """
    ledger, bags = gather(cohort.listings, cohort.labels, store, executor)
    entries = defaultdict(list)
    for entry in ledger:
        entries[entry.patient].append(entry)
    answers, blank = {}, Finding(model.card.settings.name, model.card)
    for name, label in cohort.labels.items():
        patient = Patient(name, bags[name], label)
        trained_on = model.has_seen(name) or model.has_seen_content(patient)
        answers[name] = Prediction(patient, blank, trained_on, [], _reasons(model.card, entries[name]))
    usable = [own.patient for own in answers.values() if own.patient.bags]
    # Starting workers costs more than scoring features does, but not more than running an image network.
    scoring = executor if model.card.settings.reads_pixels else InProcess()
    with_cells: Sequence[Prediction] = ()
    for name, finding, flags in scoring.encode("scoring", usable, lambda patient: patient, partial(_scorer, model)):
        whole = replace(answers[name], finding=finding, flags=flags)
        answers[name] = replace(whole, finding=replace(finding, cells={}))
        if finding.cells:
            with_cells = shown([*(own for own in with_cells if own.patient.id != name), whole])
    return ledger, list((answers | {own.patient.id: own for own in with_cells}).values())


def _scorer(model: SavedModel, device: str) -> Callable[[Patient], tuple[str, Finding, list[str]]]:
    blank = Finding(model.card.settings.name, model.card)
    return lambda patient: (patient.id, with_answer(blank, model, patient, device), model.flags(patient))


def _reasons(card: Card, entries: Sequence[Entry]) -> list[str]:
    listed = {entry.input for entry in entries}
    reasons = [f"{card.given_name(name)}: not listed" for name in card.recipes if name not in listed]
    reasons += [f"{card.given_name(entry.input)}: {entry.reason}" for entry in entries if entry.status != "done"]
    return list(dict.fromkeys(reasons))
