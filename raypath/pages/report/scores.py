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

_MOST_MODELS = 48
_MOST_DIFFERENCES = 30
_MOST_COLUMNS = 15
_MOST_GROUPS = 40
_MOST_MATRICES = 6
_MOST_MATRIX_CLASSES = 10


def patient_scores(
    results: Sequence[Result], comparisons: Sequence[Comparison], lead: Result, metric: str
) -> dict[str, Any]:
    """Returns every model's scores, what fusion adds, and how the leading model compares with the others."""
    ranking = [
        comparison
        for comparison in comparisons
        if comparison.question == "ranking" and lead.name in (comparison.model, comparison.against)
    ]
    scores = _score_section(results, comparisons, metric, lambda result: result.estimates)
    return scores | {"ranking": differences(ranking, metric)}


def cell_scores(results: Sequence[Result], comparisons: Sequence[Comparison], metric: str) -> dict[str, Any] | None:
    """Returns the scores on cells, their confusion matrices and the cost of misalignment, or None without any."""
    cells = {result.name: result.cells for result in results if result.cells}
    if not cells:
        return None
    scored = [result for result in results if result.cells]
    first = next(iter(cells.values())).predictions
    listed = [result.name for result in scored if result.candidate.role in ("asked", "single")]
    with_matrix = listed[:_MOST_MATRICES] if first.patients.classes <= _MOST_MATRIX_CLASSES else []
    scores = _score_section(scored, comparisons, metric, lambda result: cells[result.name].bootstrap.estimates())
    return scores | {
        "count": len(first.probabilities),
        "matrices": {name: cells[name].predictions.confusion().tolist() for name in with_matrix},
        "misalignment": differences(
            (comparison for comparison in comparisons if comparison.question == "misalignment"), metric
        ),
    }


def differences(comparisons: Iterable[Comparison], metric: str) -> Forest:
    """Returns a forest plot of the paired differences in the study's metric."""
    shown = [comparison for comparison in comparisons if comparison.metric == metric]
    rows = []
    for comparison in shown[:_MOST_DIFFERENCES]:
        span = Span(comparison.difference, comparison.low, comparison.high)
        rows.append(Row(comparison.model, f"against {comparison.against}", [span], tone_of(comparison), comparison.p))
    heading = f"Difference in {metric_in_text(metric)}"
    return Forest([heading], rows, of_differences=True, left_out=len(shown) - len(rows))


def subgroup_scores(groups: Sequence[SubgroupScores], metric: str) -> Forest:
    """Returns one model's scores by group. Of too many groups, those that fail and then the largest are kept."""
    by_interest = sorted(groups, key=lambda scores: (not scores.failure, -len(scores.group.patients)))
    kept = sorted(by_interest[:_MOST_GROUPS], key=groups.index)
    metrics = _plotted_metrics(metric)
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
    """Returns, for each member of the first stack, in how many folds its weight was above 0, and its mean in those."""
    for result in results:
        weights = defaultdict(list)
        for row in stack_rows(study, result):
            weights[row["member"]].append(row["weight"])
        if weights:
            used = {member: [weight for weight in by_fold if weight > 0] for member, by_fold in weights.items()}
            members = [(member, len(positive), fmean(positive or [0])) for member, positive in used.items()]
            return {"name": result.name, "folds": len(result.histories), "members": members}
    return None


def importance(results: Sequence[Result], lead: Result) -> tuple[str, Forest] | None:
    """Returns a model's name and its most important columns. It is the leading model if that reads a table."""
    with_importance = [result for result in (lead, *results) if result.importance]
    if not with_importance:
        return None
    result = with_importance[0]
    losses = [effect for effect in result.importance if effect.measure == "loss"]
    rows = [
        Row(
            effect.column,
            effect.input,
            [Span(effect.rise, effect.low, effect.high)],
            "asked" if effect.low > 0 else "unclear",
        )
        for effect in losses[:_MOST_COLUMNS]
    ]
    return result.name, Forest(["Rise in log loss"], rows, of_differences=True, left_out=len(losses) - len(rows))


def spans(estimates: Sequence[Estimate], metrics: Iterable[str]) -> list[Span]:
    """Returns the estimates of `metrics`, in that order."""
    by_metric = {estimate.metric: Span(estimate.value, estimate.low, estimate.high) for estimate in estimates}
    return [by_metric[metric] for metric in metrics]


def _plotted_metrics(metric: str) -> list[str]:
    """Returns the study's metric, and a metric of another kind to plot beside it."""
    return [metric, "accuracy" if metric == "auc" else "auc"]


def _score_section(
    results: Sequence[Result],
    comparisons: Sequence[Comparison],
    metric: str,
    estimates_of: Callable[[Result], list[Estimate]],
) -> dict[str, Any]:
    """Returns the table, plot, notes and fusion gains of the scores on patients or on cells."""
    # Where there are too many, the forms that raypath added give way to the models that the study lists.
    ranks = {"control": 0, "asked": 1}
    by_rank = sorted(results, key=lambda result: ranks.get(result.candidate.role, 2))
    kept = {result.name for result in by_rank[:_MOST_MODELS]}
    shown = [(result, estimates_of(result)) for result in results if result.name in kept]

    def forest(metrics: Sequence[str]) -> Forest:
        rows = [
            Row(result.name, _describe_inputs(result), spans(estimates, metrics), result.candidate.role)
            for result, estimates in shown
        ]
        return Forest([METRIC_NAMES[metric] for metric in metrics], rows, left_out=len(results) - len(shown))

    notes = []
    for _, estimates in shown:
        notes += [f"{METRIC_NAMES[estimate.metric]} {estimate.note}" for estimate in estimates if estimate.note]
    return {
        "table": forest(results[0].task.metrics),
        "plot": forest(_plotted_metrics(metric)),
        "notes": list(dict.fromkeys(notes)),
        "fusion": differences((comparison for comparison in comparisons if comparison.question == "fusion"), metric),
    }


def _describe_inputs(result: Result) -> str:
    """Names the inputs that a model reads, and says for how many patients it had to guess."""
    if result.candidate.role == "control":
        return "control"
    settings = result.candidate.settings
    inputs = " + ".join(getattr(settings, "modalities", settings.inputs))
    if result.blind:
        return f"{inputs}; guessed for {counted(result.blind, 'patient')}"
    return inputs
