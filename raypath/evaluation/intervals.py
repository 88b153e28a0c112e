"""95% intervals from resampling patients."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from raypath.evaluation.metrics import METRICS, Predictions, class_scores, scores

RESAMPLES = 2000
_Z = 1.959964
_CELLS_AT_ONCE = 2_000_000


@dataclass(frozen=True)
class Estimate:
    """A metric with its interval, over `n` patients. An undefined one is NaN, and `note` says why."""

    metric: str
    value: float
    low: float
    high: float
    n: int
    note: str = ""


def resamples(patients: int, seed: int) -> Iterator[np.ndarray]:
    """How often each patient is drawn, in chunks (resamples, patients) of bounded size."""
    rng = np.random.default_rng(seed)
    step = max(1, _CELLS_AT_ONCE // patients)
    for done in range(0, RESAMPLES, step):
        rows = min(step, RESAMPLES - done)
        drawn = rng.integers(patients, size=(rows, patients)) + patients * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * patients).reshape(rows, patients).astype(float)


def estimates(predictions: Predictions, classes: Sequence[str], seed: int) -> list[Estimate]:
    """Every metric with its percentile interval."""
    patients = len(predictions.labels)
    chunks = [scores(predictions, counts) for counts in resamples(patients, seed)]
    values = scores(predictions)
    found = []
    for metric in METRICS:
        value, low, high = float(values[metric][0]), np.nan, np.nan
        if np.isfinite(value):
            low, high = np.nanpercentile(np.concatenate([chunk[metric] for chunk in chunks]), [2.5, 97.5])
            # Resampling a flawless score gives only flawless scores, so no bound may pass Wilson's for that case.
            trials = _trials(predictions, metric)
            doubt = _Z**2 / (trials + _Z**2)
            low, high = min(low, value, 1 - doubt), max(high, value, doubt)
        found.append(Estimate(metric, value, float(low), float(high), patients, _note(predictions, metric, classes)))
    return found


def _trials(predictions: Predictions, metric: str) -> float:
    """The number of independent successes that a perfect score would stand for."""
    sizes = np.bincount(predictions.labels, minlength=predictions.classes)
    if metric == "accuracy":
        return float(sizes.sum())
    if predictions.positive is not None and metric in ("precision", "recall", "f1"):
        return float(sizes[predictions.positive])
    sizes = sizes[sizes > 0]
    return float(len(sizes) ** 2 / (1 / sizes).sum())


def _note(predictions: Predictions, metric: str, classes: Sequence[str]) -> str:
    if metric == "accuracy":
        return ""
    by_class = class_scores(predictions, np.ones((1, len(predictions.labels))))
    undefined = np.isnan(by_class["recall" if metric == "balanced_accuracy" else metric][0])
    if metric == "auc" and undefined.all():
        return "undefined: no fold has test patients of two classes"
    if predictions.positive is not None and metric in ("precision", "recall", "f1"):
        return (
            f"undefined: no test patient is {classes[predictions.positive]}" if undefined[predictions.positive] else ""
        )
    left_out = ", ".join(name for name, lacking in zip(classes, undefined, strict=True) if lacking)
    return f"leaves out {left_out}: too few test patients" if left_out else ""
