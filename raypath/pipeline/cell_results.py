"""What a study's models said of single cells, under its output."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from raypath.evaluation.shares import cell_shares
from raypath.pipeline.bench import Bench
from raypath.pipeline.output import Output
from raypath.pipeline.result_files import write_tables
from raypath.pipeline.results import CellResult, Comparison, Result
from raypath.study.cell_settings import CellSettings
from raypath.study.cohort import Cohort

Rows = list[dict[str, Any]]
_PLOTTED = {"f1": "Cell F1", "auc": "Cell AUC"}


def write_cell_results(bench: Bench, results: Sequence[Result], comparisons: Sequence[Comparison]) -> None:
    """Writes the tables and the plot. Those with nothing to show are removed."""
    study, cohort = bench.prepared.plan.study, bench.prepared.plan.cohort
    scored = [(result, result.cells) for result in results if result.cells]
    misalignment = [
        {"model": result.contender.aligned or result.name, "px": settings.displaced_px, **asdict(own)}
        for result, cells in scored
        if isinstance(settings := result.contender.settings, CellSettings)
        if settings.misalign_px and result.contender.role != "single"
        for own in cells.bootstrap.estimates()
    ]
    tables = {
        "cell_results": [
            {
                "model": result.name,
                "inputs": result.inputs,
                **asdict(own),
                "cells": len(cells.predictions.probabilities),
            }
            for result, cells in scored
            for own in cells.bootstrap.estimates()
        ],
        "cell_shares": [{"model": result.name} | row for result, cells in scored for row in _shares(cells, cohort)],
        "cell_comparisons": list(map(asdict, comparisons)),
        "misalignment": misalignment,
    }
    write_tables(study, tables)
    title = study.name + " (synthetic data)" * study.synthetic
    contents = {
        "cell_predictions.parquet": _predictions([(result.name, cells) for result, cells in scored], cohort),
        "misalignment.png": _plot(misalignment, title),
    }
    output = Output(study.output)
    for name, content in contents.items():
        if content:
            output.write_bytes(name, content)
        else:
            output.remove(name)


def _shares(cells: CellResult, cohort: Cohort) -> Iterator[dict[str, Any]]:
    own = cells.predictions
    shares = cell_shares(own.probabilities, own.counts)
    for row, patient in enumerate(cells.patients):
        thresholds = (1 - cells.thresholds[row], cells.thresholds[row]) if len(cohort.classes) == 2 else ()
        yield (
            {"fold": own.patients.folds[row], "patient": patient, "label": cohort.classes[own.patients.labels[row]]}
            | {"cells": own.counts[row]}
            | {f"share_{name}": share for name, share in zip(cohort.classes, shares[row], strict=True)}
            | {f"threshold_{name}": threshold for name, threshold in zip(cohort.classes, thresholds, strict=False)}
        )


def _predictions(scored: Sequence[tuple[str, CellResult]], cohort: Cohort) -> bytes:
    tables = []
    for name, cells in scored:
        own = cells.predictions
        owners = np.arange(len(own.counts), dtype=np.int32).repeat(own.counts)
        by_patient = {"model": [name] * len(own.counts), "fold": own.patients.folds.tolist(), "patient": cells.patients}
        columns = {column: pa.array(values).dictionary_encode().take(owners) for column, values in by_patient.items()}
        columns["cell"] = np.concatenate([np.arange(count, dtype=np.int32) for count in own.counts])
        tables.append(
            pa.table(columns | {f"p_{c}": p for c, p in zip(cohort.classes, own.probabilities.T, strict=True)})
        )
    content = io.BytesIO()
    if tables:
        parquet.write_table(pa.concat_tables(tables), content)
    return content.getvalue()


def _plot(rows: Rows, title: str) -> bytes:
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
