"""The report's tables and forest plots. Each has a bounded number of rows, and the CSV files have the rest."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from raypath.evaluation.intervals import Estimate
from raypath.explain.charts import Forest, Row, Span
from raypath.explain.report_words import METRIC_NAMES, counted
from raypath.pipeline.report_verdict import METRIC, tone_of
from raypath.pipeline.results import Comparison, Result

_MOST_MODELS, _MOST_DIFFERENCES, _MOST_COLUMNS = 48, 30, 15
_PLOTTED = ("accuracy", "auc")


def patient_scores(results: Sequence[Result], comparisons: Sequence[Comparison], lead: Result) -> dict[str, Any]:
    """Every model's scores, what fusion adds, and how the leading model stands against the others."""
    return _scores(results, comparisons, lambda result: result.estimates) | {
        "ranking": differences(c for c in comparisons if c.question == "ranking" and lead.name in (c.model, c.against))
    }


def cell_scores(results: Sequence[Result], comparisons: Sequence[Comparison]) -> dict[str, Any] | None:
    """The same for cells, with what misalignment costs. None if no model scores cells."""
    cells = {result.name: result.cells for result in results if result.cells}
    if not cells:
        return None
    scored = [result for result in results if result.cells]
    return _scores(scored, comparisons, lambda result: cells[result.name].bootstrap.estimates()) | {
        "count": len(next(iter(cells.values())).predictions.probabilities),
        "misalignment": differences(found for found in comparisons if found.question == "misalignment"),
    }


def differences(comparisons: Iterable[Comparison]) -> Forest:
    """Paired differences in the report's one metric."""
    own = [found for found in comparisons if found.metric == METRIC]
    rows = [
        Row(c.model, f"against {c.against}", [Span(c.difference, c.low, c.high)], tone_of(c), c.p)
        for c in own[:_MOST_DIFFERENCES]
    ]
    return Forest([f"Difference in {METRIC}"], rows, of_differences=True, left_out=len(own) - len(rows))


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


def _scores(
    results: Sequence[Result], comparisons: Sequence[Comparison], estimates_of: Callable[[Result], list[Estimate]]
) -> dict[str, Any]:
    # Where there are too many, the forms that raypath added give way to the models that the study lists.
    ranks = {"control": 0, "asked": 1}
    kept = {own.name for own in sorted(results, key=lambda own: ranks.get(own.contender.role, 2))[:_MOST_MODELS]}
    shown = [(result, estimates_of(result)) for result in results if result.name in kept]

    def forest(metrics: Sequence[str]) -> Forest:
        rows = [Row(own.name, _reads(own), spans(found, metrics), own.contender.role) for own, found in shown]
        return Forest([METRIC_NAMES[metric] for metric in metrics], rows, left_out=len(results) - len(shown))

    return {
        "table": forest(list(METRIC_NAMES)),
        "plot": forest(_PLOTTED),
        "notes": list(dict.fromkeys(f"{METRIC_NAMES[e.metric]} {e.note}" for _, own in shown for e in own if e.note)),
        "fusion": differences(found for found in comparisons if found.question == "fusion"),
    }


def _reads(result: Result) -> str:
    if result.contender.role == "control":
        return "control"
    settings = result.contender.settings
    inputs = " + ".join(getattr(settings, "modalities", settings.inputs))
    return inputs + f"; guessed for {counted(result.blind, 'patient')}" * bool(result.blind)
