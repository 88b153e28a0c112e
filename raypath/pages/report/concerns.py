"""What was lost or looks wrong, which the report puts before any score."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from raypath.experiment.preparation import Prepared
from raypath.experiment.scoring.comparing import tone_of
from raypath.experiment.scoring.results import Result
from raypath.inputs.gathering import Entry
from raypath.pages.report.controls import telling_controls
from raypath.wording import counted, decimal, interval, metric_in_text, series

if TYPE_CHECKING:
    from raypath.experiment.sweep import Trial
    from raypath.experiment.trained import Trained

# With fewer patients, a score without a single error is no surprise.
_LEAST_FOR_SUSPICION = 30


@dataclass(frozen=True)
class Concern:
    """Something lost (`bad`) or doubtful (`warn`).

    Attributes:
        text: It names no patient, file or phrase, and quotes no error, since MLflow gets it.
        details: Whatever does. They stay under the output.
    """

    tone: Literal["bad", "warn"]
    text: str
    details: Sequence[str] = ()


def concerns(trained: "Trained", lead: Result, trials: Sequence["Trial"]) -> list[Concern]:
    """The gravest first."""
    found = [*_failures(trained, trials), *_gaps(trained.prepared), *_twins(trained), *_scores(trained, lead)]
    return sorted(found, key=lambda concern: concern.tone != "bad")


def failing_groups(trained: "Trained", lead: Result) -> list[str]:
    """A line for each hospital or other group in which the leading model does clearly worse."""
    lines = []
    for scores in trained.subgroups[lead.name]:
        if failure := scores.failure:
            lines.append(
                f"{scores.group.name} ({counted(failure.n, 'patient')}): {metric_in_text(failure.metric)} "
                f"{decimal(failure.value)} ({interval(failure.low, failure.high)}), "
                f"against {decimal(lead.score(failure.metric))} for all"
            )
    return lines


def input_counts(prepared: Prepared) -> list[dict[str, Any]]:
    """For each input, what became of its files."""
    statuses = Counter((entry.input, entry.status) for entry in prepared.ledger)
    patients = Counter(name for patient in prepared.patients for name in patient.bags)
    instances = Counter[str]()
    for entry in prepared.ledger:
        instances[entry.input] += entry.instances
    return [
        {"name": name, "kind": settings.kind, "patients": patients[name]}
        | {status: statuses[name, status] for status in ("done", "excluded", "failed")}
        | {"instances": counted(instances[name], settings.instance)}
        for name, settings in prepared.study.inputs.items()
    ]


def _failures(trained: "Trained", trials: Sequence["Trial"]) -> Iterator[Concern]:
    if unscored := trained.unscored:
        whole = counted(len(trained.prepared.patients), "patient")
        yield Concern("bad", f"{len(unscored):,} of {whole} had no usable input, and no score counts them.", unscored)
    if failed := _lines(trained.prepared.failures):
        yield Concern("bad", f"{counted(len(failed), 'file')} could not be used. ledger.csv says why.", failed)
    if models := trained.failed_models:
        reasons = [f"{name}: {reason}" for name, reason in models.items()]
        yield Concern("bad", f"{counted(len(models), 'model')} could not be fitted: {series(models)}.", reasons)
    if errors := [f"Fold {own.fold}, trial {own.number}: {own.error}" for own in trials if own.status == "failed"]:
        yield Concern("bad", f"{len(errors):,} of {counted(len(trials), 'trial')} failed. trials.csv says why.", errors)


def _gaps(prepared: Prepared) -> Iterator[Concern]:
    inputs = prepared.study.inputs
    if unlabelled := prepared.cohort.left_out.unlabelled:
        yield Concern("warn", f"{counted(len(unlabelled), 'patient')} had no label, and took no part.", unlabelled)
    # An excluded file has an empty bag. A patient with no row in a table has none, and only lacks that input.
    if excluded := _lines([entry for entry in prepared.ledger if entry.status == "excluded" and entry.bag]):
        yield Concern("warn", f"{counted(len(excluded), 'file')} held nothing usable. ledger.csv says why.", excluded)
    lacking = [
        f"{patient.id} lacks {series(names)}"
        for patient in prepared.patients
        if patient.bags and (names := [name for name in inputs if name not in patient.bags])
    ]
    if lacking:
        text = f"{counted(len(lacking), 'patient')} lacked an input. subgroups.csv scores them apart."
        yield Concern("warn", text, lacking)
    damaged = _once_each(
        (slide["source"], slide["patient"], counted(slide["removed_corrupt"], "tile"))
        for slide in prepared.slides
        if slide.get("removed_corrupt")
    )
    if damaged:
        yield Concern("warn", f"Damaged tiles were dropped from {counted(len(damaged), 'slide')}.", damaged)
    thinned = _once_each(
        (scan["source"], scan["patient"], f"{scan['kept']:,} of {scan['nuclei']:,} kept")
        for scan in prepared.scans
        if scan["kept"] < scan["nuclei"] / 2
    )
    if thinned:
        pairs = counted(len(thinned), "pair")
        yield Concern("warn", f"Over half of the cells were dropped from {pairs} of scans. See scans.csv.", thinned)


def _twins(trained: "Trained") -> Iterator[Concern]:
    for conflicts, ending in ((True, "under different labels, so one is wrong"), (False, "and no split parted them")):
        groups = [
            series(f"{patient} ({label})" for patient, label in group.labels.items())
            for group in trained.prepared.duplicates
            if group.conflicts == conflicts
        ]
        if groups:
            text = f"{counted(len(groups), 'group')} of patients had identical content {ending}. See duplicates.csv."
            yield Concern("bad" if conflicts else "warn", text, groups)
    if untrained := trained.experiment.untrained:
        text = f"To keep the split as given, {counted(len(untrained), 'such patient')} had to stay out of training."
        yield Concern("warn", text, untrained)


def _scores(trained: "Trained", lead: Result) -> Iterator[Concern]:
    for control in telling_controls(trained.results.values()):
        yield Concern("warn", f"{control.warning} ({control.name} has an AUC of {decimal(control.auc.value)}).")
    if failing := failing_groups(trained, lead):
        text = f"{lead.name} does clearly worse in {counted(len(failing), 'group')} of patients. See subgroups.csv."
        yield Concern("bad", text, failing)
    metric = trained.study.metric
    unbeaten = [
        found.against
        for found in trained.comparisons
        if (found.question, found.metric, found.model) == ("control", metric, lead.name) and tone_of(found) != "good"
    ]
    if unbeaten:
        controls = "control" if len(unbeaten) == 1 else "controls"
        text = f"In {metric_in_text(metric)}, {lead.name} does not clearly beat the {controls} {series(unbeaten)}."
        yield Concern("warn", text)
    flawless = [name for name, own in trained.results.items() if own.score("accuracy") == 1]
    if flawless and len(lead.patients) >= _LEAST_FOR_SUSPICION and not trained.study.synthetic:
        yield Concern("warn", f"{series(flawless)} made no error at all. Make sure that no input gives the label away.")


def _lines(entries: Sequence[Entry]) -> list[str]:
    return _once_each((entry.source, entry.patient, entry.reason) for entry in entries)


def _once_each(found: Iterable[tuple[str, str, str]]) -> list[str]:
    """A line for each file, though a sweep may have prepared it in several ways."""
    return list({source: f"{source} ({patient}): {what}" for source, patient, what in found}.values())
