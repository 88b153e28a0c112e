"""Writes the tables and the plot of a study's predictions for single cells."""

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
from raypath.experiment.output.result_files import fold_mean_and_sd, fold_rows, numbered, repeat_column, write_tables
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
    misalignment = list(_misalignment_rows(scored))
    tables: dict[str, list[Row]] = {
        name: [] for name in ("cell_results", "cell_folds", "cell_confusion", "cell_shares")
    }
    for result, cells in scored:
        matrices = (matrix_rows(repeat.confusion(), cohort.classes) for repeat in cells.repeats)
        shares = (_share_rows(*repeat, cohort) for repeat in zip(cells.repeats, cells.thresholds, strict=True))
        rows = {
            "cell_results": _result_rows(result, cells),
            "cell_folds": fold_rows(study, experiment.task, cells.bootstrap),
            "cell_confusion": numbered(study, matrices),
            "cell_shares": numbered(study, shares),
        }
        for name, table in tables.items():
            table += [{"model": result.name} | row for row in rows[name]]
    tables |= {"cell_comparisons": list(map(asdict, comparisons)), "misalignment": misalignment}
    write_tables(study, tables)
    title = f"{study.name} (synthetic data)" if study.synthetic else study.name
    contents = {
        "cell_predictions.parquet": _predictions_parquet(
            study, [(result.name, cells) for result, cells in scored], cohort
        ),
        "misalignment.png": _misalignment_plot(misalignment, title),
    }
    output = Output(study.output)
    for name, content in contents.items():
        if content:
            output.write_bytes(name, content)
        else:
            output.remove(name)


def _misalignment_rows(scored: Sequence[tuple[Result, CellResult]]) -> Iterator[Row]:
    """Yields the rows of `misalignment.csv`: each model's cell scores at each displacement."""
    for result, cells in scored:
        candidate = result.candidate
        settings = candidate.settings
        if isinstance(settings, CellSettings) and settings.misalign_px and candidate.role != "single":
            for estimate in cells.bootstrap.estimates():
                yield {"model": candidate.aligned or result.name, "px": settings.displaced_px, **asdict(estimate)}


def _result_rows(result: Result, cells: CellResult) -> Iterator[Row]:
    for estimate in cells.bootstrap.estimates():
        row = {"inputs": result.inputs, **asdict(estimate), "cells": len(cells.predictions.probabilities)}
        yield row | fold_mean_and_sd(cells.bootstrap, estimate.metric)


def _share_rows(cells: CellPredictions, thresholds: np.ndarray, cohort: Cohort) -> Iterator[Row]:
    """Yields a row of `cell_shares.csv` for each patient. `thresholds` has each patient's threshold."""
    shares = cell_shares(cells.probabilities, cells.counts)
    patients = cells.patients
    for index, patient in enumerate(patients.patient_keys.tolist()):
        label = cohort.classes[patients.labels[index]]
        row = {"fold": patients.folds[index], "patient": patient, "label": label, "cells": cells.counts[index]}
        for name, share in zip(cohort.classes, shares[index], strict=True):
            row[f"share_{name}"] = share
        if len(cohort.classes) == 2:
            row[f"threshold_{cohort.classes[0]}"] = 1 - thresholds[index]
            row[f"threshold_{cohort.classes[1]}"] = thresholds[index]
        yield row


def _predictions_parquet(study: Study, scored: Sequence[tuple[str, CellResult]], cohort: Cohort) -> bytes:
    """Returns the content of `cell_predictions.parquet`, which is empty if no model scores cells."""
    tables = []
    for name, result in scored:
        for repeat, cells in enumerate(result.repeats):
            count = len(cells.counts)
            patients = cells.patients
            patient_of_cell = np.arange(count, dtype=np.int32).repeat(cells.counts)
            constants = {"model": name} | repeat_column(study, repeat)
            by_patient = {column: [value] * count for column, value in constants.items()}
            by_patient |= {"fold": patients.folds.tolist(), "patient": patients.patient_keys.tolist()}
            columns = {
                name: pa.array(values).dictionary_encode().take(patient_of_cell) for name, values in by_patient.items()
            }
            columns["cell"] = np.concatenate([np.arange(size, dtype=np.int32) for size in cells.counts])
            columns |= {f"p_{label}": p for label, p in zip(cohort.classes, cells.probabilities.T, strict=True)}
            tables.append(pa.table(columns))
    content = io.BytesIO()
    if tables:
        parquet.write_table(pa.concat_tables(tables), content)
    return content.getvalue()


def _misalignment_plot(rows: list[Row], title: str) -> bytes:
    """Returns a PNG of cell scores against displacement, or no bytes if there are no rows."""
    if not rows:
        return b""
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    content = io.BytesIO()
    for axes, (metric, label) in zip(figure.subplots(1, len(_PLOTTED)), _PLOTTED.items(), strict=True):
        for model in dict.fromkeys(row["model"] for row in rows):
            model_rows = [row for row in rows if (row["model"], row["metric"]) == (model, metric)]
            px, value, low, high = ([row[column] for row in model_rows] for column in ("px", "value", "low", "high"))
            (line,) = axes.plot(px, value, "o-", label=model)
            axes.fill_between(px, low, high, color=line.get_color(), alpha=0.12, linewidth=0)
        axes.set(xlabel="Displacement of the modalities (px)", ylabel=label, xticks=sorted({row["px"] for row in rows}))
    axes.legend(frameon=False)
    figure.suptitle(f"{title}: 95% intervals, resampling patients")
    figure.savefig(content, format="png", dpi=150)
    return content.getvalue()
