"""A study's case pages: a selection after training, and with `raypath explain` any patient's."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raypath.errors import InputError
from raypath.experiment.output.case_files import remove_pages
from raypath.experiment.output.folder import CASES
from raypath.experiment.saved_study import Finished, StoredPrediction, open_finished
from raypath.experiment.scoring.results import Result
from raypath.explain.findings import Finding, examine
from raypath.inputs.executor import Executor
from raypath.inputs.listing import TableListing
from raypath.models.saving.saved_model import load_model
from raypath.pages.cases.page import write_page
from raypath.pages.cases.selection import worth_a_page
from raypath.study.cell_settings import CellChoice
from raypath.study.loading import StudyLike
from raypath.tables.patient_tables import read_joined
from raypath.tables.table import Table, read_table

if TYPE_CHECKING:
    from raypath.commands.train import Trained

MAX_MODELS = 6


def leading_result(trained: "Trained") -> Result:
    """The first model that the study asks for and that could be fitted. After a sweep it is the winner."""
    return min(trained.results.values(), key=lambda result: result.candidate.role != "asked")


def write_cases(trained: "Trained") -> dict[str, str]:
    """Replaces the case pages by those most worth reading. Returns each patient's, as a path from the output."""
    prepared, leading = trained.prepared, leading_result(trained)
    study, classes = prepared.plan.study, prepared.plan.cohort.classes
    remove_pages(f"{study.output}/{CASES}")
    chosen = [leading.patients[row] for row in worth_a_page(leading.predictions, study.case_pages)]
    answers = {name: dict(_answers(own, classes)) for name, own in trained.results.items() if own.folder}
    if not (chosen and answers):
        return {}
    patients = {patient.id: patient for patient in prepared.patients}
    listed = {name for name, own in trained.results.items() if own.candidate.role == "asked"}
    finished = Finished(prepared.plan, prepared.ledger, {own: patients[own] for own in chosen}, answers, listed)
    return {patient: f"{CASES}/{name}" for patient, name in _write(finished, verify=False).items()}


def explain_cases(
    study: StudyLike, *overrides: str, patients: Sequence[str], executor: Executor | None = None
) -> dict[str, str]:
    """Adds the case pages of some patients to a trained study's output, and returns where each lies.

    A patient is explained by the fold that tested them. One whom none tested gets the whole model, and a warning.

    Raises:
        InputError: The study was not trained, has changed since, or has no such patient.
    """
    if isinstance(patients, str) or not patients:
        raise InputError("Name the patients to explain, as a list of their ids.")
    finished = open_finished(study, *overrides, patients=patients, executor=executor)
    folder = f"{finished.plan.study.output}/{CASES}"
    return {patient: f"{folder}/{name}" for patient, name in _write(finished, verify=True).items()}


def _answers(result: Result, classes: Sequence[str]) -> Iterator[tuple[str, StoredPrediction]]:
    own = result.predictions
    for patient, fold, label, row in zip(result.patients, own.folds, own.labels, own.probabilities, strict=True):
        yield patient, StoredPrediction(str(fold), classes[label], dict(zip(classes, row.tolist(), strict=True)))


def _write(finished: Finished, *, verify: bool) -> dict[str, str]:
    findings, notes = defaultdict(list), defaultdict(list)
    for entry in finished.ledger:
        if entry.status != "done" and entry.patient in finished.patients:
            notes[entry.patient].append(f"{entry.input}: nothing was used from {entry.source}: {entry.reason}")
    for name in _shown(finished):
        for patient, finding in (*_of_tested(finished, name, verify=verify), *_of_untested(finished, name)):
            findings[patient].append(finding)
    folder, tables = f"{finished.plan.study.output}/{CASES}", _tables(finished)
    return {
        own: write_page(folder, patient, findings[own], notes[own], tables)
        for own, patient in finished.patients.items()
    }


def _shown(finished: Finished) -> list[str]:
    """The first models that were asked for. An ensemble's cells are shown by its member, if that was saved alone."""
    settings = {name: finished.card(name).settings for name in finished.answers}
    shown = finished.asked[:MAX_MODELS]
    for name, own in settings.items():
        readers = [settings[other] for other in shown if own.inputs[0] in settings[other].inputs]
        if isinstance(own, CellChoice) and readers and not any(isinstance(other, CellChoice) for other in readers):
            shown.append(name)
    return shown


def _of_tested(finished: Finished, name: str, *, verify: bool) -> Iterator[tuple[str, Finding]]:
    """The answers are those of `predictions.csv`. Cells were scored in training, so their models are not loaded."""
    for fold, patients in finished.by_fold(name).items():
        card = finished.card(name, fold)
        known = {
            own.id: Finding(
                name, card, fold, finished.probabilities(name, own.id) if own.has_any(card.recipes) else None
            )
            for own in patients
        }
        if isinstance(card.settings, CellChoice):
            for patient, scores in finished.cell_scores(name, patients).items():
                known[patient] = replace(known[patient], cells={card.settings.inputs[0]: scores})
            yield from known.items()
            continue
        model = load_model(finished.folder(name, fold))
        if verify:
            finished.verify(name, model, patients)
        yield from ((own.id, examine(known[own.id], model, own)) for own in patients)


def _of_untested(finished: Finished, name: str) -> Iterator[tuple[str, Finding]]:
    if not (patients := [own for own in finished.patients.values() if own.id not in finished.answers[name]]):
        return
    model = load_model(finished.folder(name))
    for patient in patients:
        finding = examine(Finding(name, model.card), model, patient)
        seen = f"{name} was trained or validated on this patient, so its answer is no test of it."
        yield patient.id, replace(finding, remarks=(seen,) * model.has_seen(patient.id) + finding.remarks)


def _tables(finished: Finished) -> list[Table]:
    """Those that hold categories, whose names no bag keeps."""
    study, ids = finished.plan.study, finished.plan.cohort.labels
    return [
        read_joined(own.uri, study.patient, ids, own.recipe.settings.patient)
        if own.recipe.settings.file
        else read_table(own.uri, study.patient)
        for own in finished.plan.listings.values()
        if isinstance(own, TableListing) and own.recipe.categorical
    ]
