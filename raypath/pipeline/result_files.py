"""The tables of results under a study's output."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from raypath.evaluation import curves
from raypath.evaluation.intervals import Bootstrap
from raypath.pipeline.bench import Bench
from raypath.pipeline.output import Output
from raypath.pipeline.results import Comparison, Result, joined
from raypath.study.settings import Study

Rows = Iterator[dict[str, Any]]


def write_results(bench: Bench, results: Sequence[Result], comparisons: Sequence[Comparison]) -> None:
    """Writes every table. One with no rows is removed, so that none is left over from an earlier run."""
    tables = {
        name: [{"model": result.name} | row for result in results for row in rows_of(result, bench)]
        for name, rows_of in _TABLES.items()
    }
    write_tables(bench.prepared.plan.study, tables | {"comparisons": list(map(asdict, comparisons))})


def write_tables(study: Study, tables: Mapping[str, list[dict[str, Any]]]) -> None:
    """Writes tables by name, saying in every note if the data is synthetic."""
    for name, rows in tables.items():
        for row in rows:
            if study.synthetic and "note" in row:
                row["note"] = joined(row["note"], "synthetic data")
        Output(study.output).write_table(name, rows)


def _predictions(result: Result, bench: Bench) -> Rows:
    classes, own = bench.prepared.plan.cohort.classes, result.predictions
    for patient, fold, label, row in zip(
        result.patients, own.folds.tolist(), own.labels, own.probabilities, strict=True
    ):
        named = {"fold": fold, "patient": patient, "label": classes[label], "predicted": classes[row.argmax()]}
        yield named | {f"p_{name}": probability for name, probability in zip(classes, row.tolist(), strict=True)}


def _results(result: Result, bench: Bench) -> Rows:
    for estimate in result.estimates:
        yield {"inputs": result.inputs, **asdict(estimate), "note": joined(estimate.note, result.caveat)}


def _classes(result: Result, bench: Bench) -> Rows:
    for label, name in enumerate(bench.prepared.plan.cohort.classes):
        yield from ({"class": name, **asdict(estimate)} for estimate in result.bootstrap.class_estimates(label))


def _subgroups(result: Result, bench: Bench) -> Rows:
    plan = bench.prepared.plan
    groups = {
        f"lacks {name}": lacking
        for name in plan.listings
        if (lacking := np.array([name not in bench.patients[patient].bags for patient in result.patients])).any()
    }
    if groups and (complete := ~np.any(list(groups.values()), axis=0)).any():
        groups["has every input"] = complete
    for group, rows in groups.items():
        within = Bootstrap(result.predictions.among(rows), plan.cohort.classes, plan.study.seed)
        yield from ({"patients": group, **asdict(estimate)} for estimate in within.estimates())


def _confusion(result: Result, bench: Bench) -> Rows:
    return curves.confusion_rows(result.predictions, bench.prepared.plan.cohort.classes)


def _roc(result: Result, bench: Bench) -> Rows:
    for label, name in enumerate(bench.prepared.plan.cohort.classes):
        if (rates := curves.true_positive_rates(result.predictions, label)) is not None:
            for false_rate, true_rate in zip(curves.FALSE_POSITIVE_RATES, rates, strict=True):
                yield {"class": name, "false_positive_rate": false_rate, "true_positive_rate": true_rate}


def _calibration(result: Result, bench: Bench) -> Rows:
    return curves.calibration_rows(result.predictions, bench.prepared.plan.cohort.classes)


_TABLES: dict[str, Callable[[Result, Bench], Rows]] = {
    "predictions": _predictions,
    "results": _results,
    "classes": _classes,
    "subgroups": _subgroups,
    "confusion": _confusion,
    "roc": _roc,
    "calibration": _calibration,
    "importance": lambda result, bench: map(asdict, result.importance),
}
