"""The report's curves and confusion matrices, for a few models and the largest classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from raypath.evaluation import curves
from raypath.evaluation.metrics import CLASS_METRICS, Predictions
from raypath.experiment.scoring.results import Result
from raypath.pages.report.charts import Forest, Row, polyline
from raypath.pages.report.scores import spans
from raypath.wording import METRIC_NAMES, counted

_MOST_MODELS, _MOST_CURVED_CLASSES, _MOST_MATRIX_CLASSES, _MOST_CLASS_ROWS, _MOST_MIX_UPS = 6, 6, 10, 20, 8


def curves_and_matrices(results: Sequence[Result], lead: Result, classes: Sequence[str]) -> dict[str, Any]:
    """The leading model comes first, then its single-input forms, then the other models that the study lists."""
    others = [own for own in results if own is not lead and own.candidate.role in ("asked", "single")]
    others.sort(key=lambda own: (own.name not in lead.candidate.singles, own.candidate.role != "asked"))
    shown = [lead, *others][:_MOST_MODELS]
    sizes = np.bincount(lead.predictions.labels, minlength=len(classes))
    positive = 1 if lead.predictions.positive is None else lead.predictions.positive
    curved = [positive] if len(classes) == 2 else _largest(sizes, _MOST_CURVED_CLASSES)
    rows = [
        Row(classes[n], counted(sizes[n], "patient"), spans(lead.bootstrap.class_estimates(n), CLASS_METRICS))
        for n in _largest(sizes, _MOST_CLASS_ROWS)
    ]
    return {
        "models": [
            {"name": own.name, "calibration": _calibration(own.predictions, positive)}
            | _confusion(own.predictions, classes)
            for own in shown
        ],
        "models_left_out": 1 + len(others) - len(shown),
        "positive": classes[positive] if len(classes) == 2 else None,
        "rocs": [(classes[label], lines) for label in curved if (lines := _rocs(shown, label))],
        "classes_left_out": len(classes) - len(curved) if len(classes) > 2 else 0,
        "by_class": Forest([METRIC_NAMES[name] for name in CLASS_METRICS], rows, left_out=len(classes) - len(rows)),
    }


def _largest(sizes: np.ndarray, most: int) -> list[int]:
    return sorted(np.argsort(-sizes, kind="stable")[:most].tolist())


def _rocs(results: Sequence[Result], label: int) -> list[tuple[str, float]]:
    """Each model's curve and AUC. They share their patients, so all have one or none has."""
    return [
        (
            polyline([0, *curves.FALSE_POSITIVE_RATES], [0, *rates]),
            float(own.bootstrap.by_repeat["class_auc"][label, 0]),
        )
        for own in results
        if (rates := curves.true_positive_rates(own.predictions, label)) is not None
    ]


def _calibration(predictions: Predictions, positive: int) -> list[tuple[float, float, int]]:
    """That of the positive class, or with more than two classes that of whichever was predicted."""
    if predictions.classes == 2:
        return curves.calibration(predictions, positive)
    is_wrong = (predictions.predicted != predictions.labels).astype(int)
    return curves.calibration(Predictions(is_wrong, predictions.probabilities.max(1)[:, None], predictions.folds), 0)


def _confusion(predictions: Predictions, classes: Sequence[str]) -> dict[str, Any]:
    """The matrix, or where that could not be read its largest counts off the diagonal."""
    counts = curves.confusion(predictions)
    if len(classes) <= _MOST_MATRIX_CLASSES:
        return {"matrix": counts.tolist(), "mix_ups": []}
    np.fill_diagonal(counts, 0)
    largest = np.unravel_index(np.argsort(-counts, axis=None, kind="stable")[:_MOST_MIX_UPS], counts.shape)
    pairs = [(classes[label], classes[called], counts[label, called]) for label, called in zip(*largest, strict=True)]
    return {"matrix": None, "mix_ups": [pair for pair in pairs if pair[2]]}
