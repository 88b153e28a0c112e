"""`report.html`: a whole study for a reader."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from raypath import wording
from raypath.experiment.output.folder import REPORT, Output
from raypath.experiment.scoring.results import Result
from raypath.pages.cases.selection import confident_errors
from raypath.pages.rendering import render
from raypath.pages.report.concerns import Concern, concerns, input_counts
from raypath.pages.report.controls import leakage, read_phrases
from raypath.pages.report.curves import curves_and_matrices
from raypath.pages.report.methods import methods, sweep_winners
from raypath.pages.report.scores import cell_scores, importance, patient_scores, stack_weights, subgroup_scores

if TYPE_CHECKING:
    from raypath.experiment.sweep import Sweep
    from raypath.experiment.trained import Trained

_MOST_ERRORS = 10


def write_report(trained: "Trained", pages: Mapping[str, str], sweep: "Sweep | None" = None) -> str:
    """Writes the report, and returns the copy that may leave the output. `pages` are the case pages, by patient.

    Whatever names a patient, hospital, file or phrase is under `private`, which that copy's template is never given.
    """
    plan, lead, results = trained.plan, trained.leading_result, list(trained.results.values())
    output, found = Output(plan.study.output), concerns(trained, lead, sweep.trials if sweep else ())
    phrases = read_phrases(output.folder) if output.read("phrases.csv") else []
    metric = plan.study.metric
    shared = {
        "words": wording,
        "name": plan.study.name,
        "synthetic": plan.study.synthetic,
        "written": f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        "classes": plan.cohort.classes,
        "left_out": plan.cohort.left_out.describe().replace("`where`", "the study's “where” setting"),
        "folds": len(lead.cards),
        "tested": lead.bootstrap.units[0].count,
        "tested_first": len(lead.patients),
        "lead": lead.name,
        "concerns": [Concern(own.tone, own.text) for own in found],
        "notes": trained.notes,
        "inputs": input_counts(trained.prepared),
        "repeats": len(lead.repeats),
        "resampled": "hospitals" if lead.bootstrap.units[-1].are_hospitals else "patients",
        "verdict": trained.verdict,
        "cell_verdict": trained.cell_verdict,
        "scores": patient_scores(results, trained.comparisons, lead, metric),
        "cells": cell_scores(results, trained.cell_comparisons, metric),
        "stack": stack_weights(plan.study, results),
        "importance": importance(results, lead),
        "sweep": sweep and sweep_winners(sweep),
        "curves": curves_and_matrices(results, lead, plan.cohort.classes),
        "leakage": leakage(trained, lead),
        "reads_reports": any(given.instance == "passage" for given in plan.study.inputs.values()),
        "phrase_count": len(phrases),
        "error_count": int((lead.predictions.predicted != lead.predictions.labels).sum()),
        "methods": methods(trained, sweep),
    }
    private = {
        "details": [own.details for own in found],
        "where": plan.study.where,
        "phrases": phrases,
        "errors": _errors(trained, lead),
        "pages": pages,
        "subgroups": subgroup_scores(trained.subgroups[lead.name], metric),
    }
    output.write_bytes(REPORT, render("report.html", private=private, **shared))
    return render("report.html", private=None, **shared).decode()


def _errors(trained: "Trained", lead: Result) -> list[dict[str, Any]]:
    """All results list the same patients in the same order."""
    cohort, own = trained.cohort, lead.predictions
    rows = confident_errors(own, _MOST_ERRORS)
    others = [
        other.predictions.among(rows).predicted
        for other in trained.results.values()
        if other is not lead and other.candidate.role in ("asked", "single")
    ]
    return [
        {
            "patient": lead.patients[row],
            "site": cohort.sites.get(lead.patients[row], ""),
            "label": cohort.classes[own.labels[row]],
            "predicted": cohort.classes[own.probabilities[row].argmax()],
            "probability": own.probabilities[row].max(),
            "also_wrong": (sum(int(other[place] != own.labels[row]) for other in others), len(others)),
        }
        for place, row in enumerate(rows)
    ]
