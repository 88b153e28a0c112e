"""The report's tables and forest plots. Each has a bounded number of rows, and the CSV files have the rest."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from raypath.evaluation.intervals import Estimate
from raypath.experiment.output.result_files import stack_rows
from raypath.experiment.scoring.comparing import Comparison, tone_of
from raypath.experiment.scoring.results import Result
from raypath.experiment.scoring.subgroups import SubgroupScores
from raypath.pages.report.charts import Forest, Row, Span
from raypath.study.settings import Study
from raypath.wording import METRIC_NAMES, counted, metric_in_text

_MOST_MODELS, _MOST_DIFFERENCES, _MOST_COLUMNS, _MOST_GROUPS, _MOST_MATRICES = 48, 30, 15, 40, 6
_MOST_MATRIX_CLASSES = 10


def patient_scores(
    results: Sequence[Result], comparisons: Sequence[Comparison], lead: Result, metric: str
) -> dict[str, Any]:
    """Every model's scores, what fusion adds, and how the leading model stands against the others."""
    ranking = [
        found for found in comparisons if found.question == "ranking" and lead.name in (found.model, found.against)
    ]
    scores = _scores(results, comparisons, metric, lambda result: result.estimates)
    return scores | {"ranking": differences(ranking, metric)}


def cell_scores(results: Sequence[Result], comparisons: Sequence[Comparison], metric: str) -> dict[str, Any] | None:
    """The same for cells, with confusion matrices and what misalignment costs. None if no model scores cells."""
    cells = {result.name: result.cells for result in results if result.cells}
    if not cells:
        return None
    scored, first = [result for result in results if result.cells], next(iter(cells.values())).predictions
    listed = [result.name for result in scored if result.candidate.role in ("asked", "single")]
    with_matrix = listed[:_MOST_MATRICES] if first.patients.classes <= _MOST_MATRIX_CLASSES else []
    return _scores(scored, comparisons, metric, lambda result: cells[result.name].bootstrap.estimates()) | {
        "count": len(first.probabilities),
        "matrices": {name: cells[name].predictions.confusion().tolist() for name in with_matrix},
        "misalignment": differences((found for found in comparisons if found.question == "misalignment"), metric),
    }


def differences(comparisons: Iterable[Comparison], metric: str) -> Forest:
    """Paired differences in the study's metric."""
    shown = [found for found in comparisons if found.metric == metric]
    rows = [
        Row(c.model, f"against {c.against}", [Span(c.difference, c.low, c.high)], tone_of(c), c.p)
        for c in shown[:_MOST_DIFFERENCES]
    ]
    heading = f"Difference in {metric_in_text(metric)}"
    return Forest([heading], rows, of_differences=True, left_out=len(shown) - len(rows))


def subgroup_scores(groups: Sequence[SubgroupScores], metric: str) -> Forest:
    """One model's scores by group. Where there are too many, those that fail and then the largest are kept."""
    by_interest = sorted(groups, key=lambda scores: (not scores.failure, -len(scores.group.patients)))
    kept, metrics = sorted(by_interest[:_MOST_GROUPS], key=groups.index), _plotted(metric)
    rows = [
        Row(
            scores.group.name,
            counted(max(estimate.n for estimate in scores.estimates), "patient"),
            spans(scores.estimates, metrics),
            "bad" if scores.failure else "asked",
        )
        for scores in kept
    ]
    return Forest([METRIC_NAMES[name] for name in metrics], rows, left_out=len(groups) - len(rows))


def stack_weights(study: Study, results: Sequence[Result]) -> dict[str, Any] | None:
    """For the first stack, in how many folds each member had a say, and its mean weight in those."""
    for result in results:
        weights = defaultdict(list)
        for row in stack_rows(study, result):
            weights[row["member"]].append(row["weight"])
        if weights:
            used = {member: [weight for weight in by_fold if weight > 0] for member, by_fold in weights.items()}
            members = [(member, len(found), fmean(found or [0])) for member, found in used.items()]
            return {"name": result.name, "folds": len(result.histories), "members": members}
    return None


def importance(results: Sequence[Result], lead: Result) -> tuple[str, Forest] | None:
    """A model's name and its weightiest columns. It is the leading model if that reads a table."""
    result = next((own for own in (lead, *results) if own.importance), None)
    if not result:
        return None
    losses = [own for own in result.importance if own.measure == "loss"]
    rows = [
        Row(own.column, own.input, [Span(own.rise, own.low, own.high)], "asked" if own.low > 0 else "unclear")
        for own in losses[:_MOST_COLUMNS]
    ]
    return result.name, Forest(["Rise in log loss"], rows, of_differences=True, left_out=len(losses) - len(rows))


def spans(estimates: Sequence[Estimate], metrics: Iterable[str]) -> list[Span]:
    """Some of the estimates, in the order of `metrics`."""
    by_metric = {own.metric: Span(own.value, own.low, own.high) for own in estimates}
    return [by_metric[metric] for metric in metrics]


def _plotted(metric: str) -> list[str]:
    """The study's metric, and one of another kind beside it."""
    return [metric, "accuracy" if metric == "auc" else "auc"]


def _scores(
    results: Sequence[Result],
    comparisons: Sequence[Comparison],
    metric: str,
    estimates_of: Callable[[Result], list[Estimate]],
) -> dict[str, Any]:
    # Where there are too many, the forms that raypath added give way to the models that the study lists.
    ranks = {"control": 0, "asked": 1}
    kept = {own.name for own in sorted(results, key=lambda own: ranks.get(own.candidate.role, 2))[:_MOST_MODELS]}
    shown = [(result, estimates_of(result)) for result in results if result.name in kept]

    def forest(metrics: Sequence[str]) -> Forest:
        rows = [Row(own.name, _reads(own), spans(found, metrics), own.candidate.role) for own, found in shown]
        return Forest([METRIC_NAMES[metric] for metric in metrics], rows, left_out=len(results) - len(shown))

    return {
        "table": forest(results[0].task.metrics),
        "plot": forest(_plotted(metric)),
        "notes": list(dict.fromkeys(f"{METRIC_NAMES[e.metric]} {e.note}" for _, own in shown for e in own if e.note)),
        "fusion": differences((found for found in comparisons if found.question == "fusion"), metric),
    }


def _reads(result: Result) -> str:
    if result.candidate.role == "control":
        return "control"
    settings = result.candidate.settings
    inputs = " + ".join(getattr(settings, "modalities", settings.inputs))
    return inputs + f"; guessed for {counted(result.blind, 'patient')}" * bool(result.blind)
