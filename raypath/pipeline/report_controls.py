"""The report's leakage controls: what can be told without looking at the disease."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from raypath.explain.charts import Span
from raypath.explain.report_words import counted, series
from raypath.pipeline.prepare import Prepared
from raypath.pipeline.report_scores import differences, spans
from raypath.pipeline.results import Result
from raypath.storage import files
from raypath.storage.sheets import as_written
from raypath.study.input_settings import ReportInput, TableInput

if TYPE_CHECKING:
    from raypath.pipeline.train import Trained

_CHANCE_AUC = 0.5
# What each control knows, and what it means if that is enough.
_MEANINGS = {
    "majority": ("How common each class is", ""),
    "site_only": (
        "The patient's hospital",
        "The hospital alone predicts the label, so a model may be reading stain, scanner or report template",
    ),
    "mean_colour": (
        "Each cell's mean colour",
        "Mean colour alone predicts the label, so a model may be reading the staining batch",
    ),
}


@dataclass(frozen=True)
class Control:
    """A control's scores. It has a warning if its AUC is clearly above chance."""

    name: str
    knows: str
    accuracy: Span
    auc: Span
    warning: str


def controls(results: Iterable[Result]) -> list[Control]:
    """Those among the results. One that scores cells comes a second time, for them."""
    found = []
    for result in results:
        if result.contender.role == "control":
            knows, warning = _MEANINGS[result.contender.settings.model]
            levels = {result.name: result.estimates}
            if result.cells:
                levels[f"{result.name} on cells"] = result.cells.bootstrap.estimates()
            for name, estimates in levels.items():
                accuracy, auc = spans(estimates, ("accuracy", "auc"))
                found.append(Control(name, knows, accuracy, auc, warning if auc.low > _CHANCE_AUC else ""))
    return found


def telling_controls(results: Iterable[Result]) -> list[Control]:
    """A control for each warning."""
    return list({control.warning: control for control in controls(results) if control.warning}.values())


def leakage(trained: "Trained", lead: Result) -> dict[str, Any]:
    """All of it but the phrases."""
    return {
        "controls": controls(trained.results.values()),
        "gains": differences(c for c in trained.comparisons if (c.question, c.model) == ("control", lead.name)),
        "guards": _guards(trained.prepared),
    }


def read_phrases(output: str) -> list[dict[str, str]]:
    """The rows of `phrases.csv`, the most telling first."""
    if not files.exists(uri := f"{output}/phrases.csv"):
        return []
    rows = csv.DictReader(io.StringIO(files.read_bytes(uri).decode(), newline=""))
    return sorted(
        ({column: as_written(cell) for column, cell in row.items()} for row in rows),
        key=lambda row: float(row["share_elsewhere"]) - float(row["share_in_class"]),
    )


def _guards(prepared: Prepared) -> list[str]:
    study, hospitals = prepared.plan.study, counted(len(set(prepared.plan.cohort.sites.values())), "hospital")
    guards = ["No patient is on both sides of a split, nor are two patients who share identical content."]
    if study.site is None:
        guards.append("The study names no site column, so it cannot tell whether a model reads the hospital.")
    elif study.split.by == "site":
        guards.append(f"The split is by hospital, and the cohort has {hospitals}.")
    elif study.split.column:
        guards.append(f"The column “{study.split.column}” gives the split, which was not checked against hospitals.")
    else:
        guards.append(f"The split ignores the cohort's {hospitals}. Set split.by: site to test on unseen ones.")
    for name, own in study.inputs.items():
        if isinstance(own, ReportInput):
            masked = "Names of the diagnoses were masked in “{}”."
            guards.append(
                (masked if own.mask else "Nothing was masked in “{}”, which may state the label.").format(name)
            )
        if isinstance(own, TableInput):
            waived = f", except for {series(own.allow)}, which the study allows" * bool(own.allow)
            guards.append(f"No column of “{name}” was found to give the label away{waived}.")
    ink = defaultdict(list)
    for slide in prepared.slides:
        ink[slide["label"]].append(slide["ink_fraction"])
    if any(map(any, ink.values())):
        shares = sorted(((fmean(own), label) for label, own in ink.items()), reverse=True)
        guards.append(f"Pen ink, as a share of tissue: {series(f'{share:.1%} in {label}' for share, label in shares)}.")
    return guards
