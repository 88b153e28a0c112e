"""Writes the case pages of a trained study, with each patient explained by the fold that tested them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from raypath.experiment.output.case_files import remove_pages
from raypath.experiment.output.folder import CASES
from raypath.experiment.saved_study import Finished, StoredPrediction
from raypath.experiment.scoring.results import Result
from raypath.experiment.trained import Trained
from raypath.explain.findings import Finding, examine
from raypath.models.saving.saved_model import load_model
from raypath.pages.cases.page import write_page
from raypath.pages.cases.selection import worth_a_page
from raypath.study.cell_settings import CellChoice
from raypath.tables.table import Table

MAX_MODELS = 6


def write_cases(trained: Trained) -> dict[str, str]:
    """Replaces the case pages by those most worth reading. Returns each patient's, as a path from the output."""
    prepared, leading = trained.prepared, trained.leading_result
    study, classes = prepared.study, prepared.cohort.classes
    remove_pages(f"{study.output}/{CASES}")
    chosen = [leading.patients[row] for row in worth_a_page(leading.predictions, study.case_pages)]
    answers = {name: dict(_answers(own, classes)) for name, own in trained.results.items() if own.folder}
    if not (chosen and answers):
        return {}
    patients = {patient.id: patient for patient in prepared.patients}
    listed = {name for name, own in trained.results.items() if own.candidate.role == "asked"}
    finished = Finished(prepared.plan, prepared.ledger, {own: patients[own] for own in chosen}, answers, listed)
    return {patient: f"{CASES}/{name}" for patient, name in add_cases(finished, verify=False).items()}


def _answers(result: Result, classes: Sequence[str]) -> Iterator[tuple[str, StoredPrediction]]:
    own = result.predictions
    for patient, fold, label, row in zip(result.patients, own.folds, own.labels, own.probabilities, strict=True):
        yield patient, StoredPrediction(str(fold), classes[label], dict(zip(classes, row.tolist(), strict=True)))


def add_cases(finished: Finished, *, verify: bool) -> dict[str, str]:
    """Writes a page for each patient of `finished`, and returns its name. `verify` checks the stored predictions."""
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
        table for listing in finished.plan.listings.values() for table in listing.category_tables(study.patient, ids)
    ]
