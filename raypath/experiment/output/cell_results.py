"""What a study's models said of single cells, under its output."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from raypath.evaluation.cell_metrics import CellPredictions
from raypath.evaluation.curves import matrix_rows
from raypath.evaluation.shares import cell_shares
from raypath.experiment.experiment import Experiment
from raypath.experiment.output.folder import Output
from raypath.experiment.output.result_files import fold_rows, numbered, over_folds, repeat_column, write_tables
from raypath.experiment.scoring.comparing import Comparison
from raypath.experiment.scoring.results import CellResult, Result
from raypath.study.cell_settings import CellSettings
from raypath.study.cohort import Cohort
from raypath.study.settings import Study
from raypath.tasks.base import Row

_PLOTTED = {"f1": "Cell F1", "auc": "Cell AUC"}


def write_cell_results(experiment: Experiment, results: Sequence[Result], comparisons: Sequence[Comparison]) -> None:
    """Writes the tables and the plot. Those with nothing to show are removed."""
    study, cohort = experiment.study, experiment.cohort
    scored = [(result, result.cells) for result in results if result.cells]
    misalignment = [
        {"model": result.candidate.aligned or result.name, "px": settings.displaced_px, **asdict(own)}
        for result, cells in scored
        if isinstance(settings := result.candidate.settings, CellSettings)
        if settings.misalign_px and result.candidate.role != "single"
        for own in cells.bootstrap.estimates()
    ]
    tables: dict[str, list[Row]] = {
        name: [] for name in ("cell_results", "cell_folds", "cell_confusion", "cell_shares")
    }
    for result, cells in scored:
        matrices = (matrix_rows(repeat.confusion(), cohort.classes) for repeat in cells.repeats)
        shares = (_shares(*repeat, cohort) for repeat in zip(cells.repeats, cells.thresholds, strict=True))
        rows = {
            "cell_results": _results(result, cells),
            "cell_folds": fold_rows(study, experiment.task, cells.bootstrap),
            "cell_confusion": numbered(study, matrices),
            "cell_shares": numbered(study, shares),
        }
        for name, table in tables.items():
            table += [{"model": result.name} | row for row in rows[name]]
    tables |= {"cell_comparisons": list(map(asdict, comparisons)), "misalignment": misalignment}
    write_tables(study, tables)
    title = study.name + " (synthetic data)" * study.synthetic
    contents = {
        "cell_predictions.parquet": _predictions(study, [(result.name, cells) for result, cells in scored], cohort),
        "misalignment.png": _plot(misalignment, title),
    }
    output = Output(study.output)
    for name, content in contents.items():
        if content:
            output.write_bytes(name, content)
        else:
            output.remove(name)


def _results(result: Result, cells: CellResult) -> Iterator[Row]:
    for estimate in cells.bootstrap.estimates():
        row = {"inputs": result.inputs, **asdict(estimate), "cells": len(cells.predictions.probabilities)}
        yield row | over_folds(cells.bootstrap, estimate.metric)


def _shares(cells: CellPredictions, by_patient: np.ndarray, cohort: Cohort) -> Iterator[Row]:
    """`by_patient` has each one's threshold."""
    shares, patients = cell_shares(cells.probabilities, cells.counts), cells.patients
    for row, patient in enumerate(patients.patient_keys.tolist()):
        thresholds = (1 - by_patient[row], by_patient[row]) if len(cohort.classes) == 2 else ()
        yield (
            {"fold": patients.folds[row], "patient": patient, "label": cohort.classes[patients.labels[row]]}
            | {"cells": cells.counts[row]}
            | {f"share_{name}": share for name, share in zip(cohort.classes, shares[row], strict=True)}
            | {f"threshold_{name}": threshold for name, threshold in zip(cohort.classes, thresholds, strict=False)}
        )


def _predictions(study: Study, scored: Sequence[tuple[str, CellResult]], cohort: Cohort) -> bytes:
    tables = []
    for name, result in scored:
        for repeat, cells in enumerate(result.repeats):
            count, patients = len(cells.counts), cells.patients
            owners = np.arange(count, dtype=np.int32).repeat(cells.counts)
            constants = {"model": name} | repeat_column(study, repeat)
            by_patient = {column: [value] * count for column, value in constants.items()}
            by_patient |= {"fold": patients.folds.tolist(), "patient": patients.patient_keys.tolist()}
            columns = {name: pa.array(values).dictionary_encode().take(owners) for name, values in by_patient.items()}
            columns["cell"] = np.concatenate([np.arange(size, dtype=np.int32) for size in cells.counts])
            columns |= {f"p_{label}": p for label, p in zip(cohort.classes, cells.probabilities.T, strict=True)}
            tables.append(pa.table(columns))
    content = io.BytesIO()
    if tables:
        parquet.write_table(pa.concat_tables(tables), content)
    return content.getvalue()


def _plot(rows: list[Row], title: str) -> bytes:
    if not rows:
        return b""
    from matplotlib.figure import Figure

    figure, content = Figure((9, 4), layout="constrained"), io.BytesIO()
    for axes, (metric, label) in zip(figure.subplots(1, len(_PLOTTED)), _PLOTTED.items(), strict=True):
        for model in dict.fromkeys(row["model"] for row in rows):
            own = [row for row in rows if (row["model"], row["metric"]) == (model, metric)]
            px, value, low, high = ([row[column] for row in own] for column in ("px", "value", "low", "high"))
            (line,) = axes.plot(px, value, "o-", label=model)
            axes.fill_between(px, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
        axes.set(xlabel="Displacement of the modalities (px)", ylabel=label, xticks=sorted({row["px"] for row in rows}))
    axes.legend(frameon=False)
    figure.suptitle(f"{title}: 95% intervals, resampling patients")
    figure.savefig(content, format="png", dpi=150)
    return content.getvalue()
