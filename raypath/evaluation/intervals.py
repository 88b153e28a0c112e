"""95% intervals from resampling patients. They are conditional on the fitted models."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from raypath.evaluation.cell_metrics import CellPredictions
from raypath.evaluation.metrics import CLASS_METRICS, METRICS, Predictions, scores

RESAMPLES = 2000
_Z = 1.959964
_CELLS_AT_ONCE = 250_000


@dataclass(frozen=True)
class Estimate:
    """A metric with its interval, over `n` patients. An undefined one is NaN, and `note` says why."""

    metric: str
    value: float
    low: float
    high: float
    n: int
    note: str = ""


class Bootstrap:
    """One model's scores on resamples. With one seed, all models see the same resamples and can be paired.

    Given `cells`, the scores are theirs, and what is resampled is still patients.
    """

    def __init__(
        self, predictions: Predictions, classes: Sequence[str], seed: int, cells: CellPredictions | None = None
    ) -> None:
        self.predictions, self.cells, self._classes = predictions, cells, classes
        score: Callable = cells.scores if cells else partial(scores, predictions)
        self._sizes = np.bincount(predictions.labels, minlength=predictions.classes)
        self._calls = np.bincount(predictions.predicted, minlength=predictions.classes)
        self.values = {metric: values[0] for metric, values in score().items()}
        chunks = [score(counts) for counts in _resamples(len(predictions.labels), seed)]
        self.replicates = {metric: np.concatenate([chunk[metric] for chunk in chunks]) for metric in self.values}

    def estimates(self) -> list[Estimate]:
        """Every overall metric."""
        patients = len(self.predictions.labels)
        return [
            Estimate(
                metric,
                *_bounded(self.values[metric], self.replicates[metric], self.doubt(metric)),
                patients,
                self.note(metric),
            )
            for metric in METRICS
        ]

    def class_estimates(self, label: int) -> list[Estimate]:
        """One class's metrics against the rest."""
        size, found = int(self._sizes[label]), []
        for metric in CLASS_METRICS:
            value, replicates = self.values[f"class_{metric}"][label], self.replicates[f"class_{metric}"][:, label]
            reason = "no fold tests both it and another class" if size else "it has no test patient"
            note = f"undefined: {reason}" if np.isnan(value) else ""
            found.append(
                Estimate(metric, *_bounded(value, replicates, _doubt(self._trials(metric)[label])), size, note)
            )
        return found

    def doubt(self, metric: str) -> float:
        """How far below a perfect score the truth could lie, with this many patients."""
        if metric == "accuracy":
            return _doubt(self._sizes.sum())
        if (positive := self.predictions.positive) is not None and self._describes_positive(metric):
            return _doubt(self._trials(metric)[positive])
        trials = self._trials(metric)[self._sizes > 0].clip(1)
        return _doubt(len(trials) ** 2 / (1 / trials).sum())

    def _trials(self, metric: str) -> np.ndarray:
        """For each class, how many patients a metric is a share of."""
        return self._calls if metric == "precision" else self._sizes

    def note(self, metric: str) -> str:
        """Why a metric is undefined, or which classes it leaves out."""
        if metric == "accuracy":
            return ""
        undefined = np.isnan(self.values["class_recall" if metric == "balanced_accuracy" else f"class_{metric}"])
        if metric == "auc" and undefined.all():
            return "undefined: no fold has test patients of two classes"
        if (positive := self.predictions.positive) is not None and self._describes_positive(metric):
            return f"undefined: no test patient is {self._classes[positive]}" if undefined[positive] else ""
        left_out = ", ".join(name for name, lacking in zip(self._classes, undefined, strict=True) if lacking)
        return f"leaves out {left_out}: too few test patients" if left_out else ""

    def _describes_positive(self, metric: str) -> bool:
        return self.predictions.positive is not None and metric in ("precision", "recall", "f1")


def percentiles(value: float, replicates: np.ndarray) -> tuple[float, float]:
    """The middle 95% of the defined replicates, stretched to hold the value itself."""
    low, high = np.nanpercentile(np.append(replicates, value), [2.5, 97.5])
    return float(min(low, value)), float(max(high, value))


def chunk_sizes(total: int, patients: int) -> list[int]:
    """Divides resamples into chunks that stay in a CPU's cache."""
    step = max(1, _CELLS_AT_ONCE // patients)
    return [min(step, total - done) for done in range(0, total, step)]


def _resamples(patients: int, seed: int) -> Iterator[np.ndarray]:
    """How often each patient is drawn, in chunks (resamples, patients)."""
    rng = np.random.default_rng(seed)
    for rows in chunk_sizes(RESAMPLES, patients):
        drawn = rng.integers(patients, size=(rows, patients)) + patients * np.arange(rows)[:, None]
        yield np.bincount(drawn.ravel(), minlength=rows * patients).reshape(rows, patients).astype(float)


def _doubt(trials: float) -> float:
    """The width of Wilson's interval when every trial succeeds."""
    return float(_Z**2 / (trials + _Z**2))


def _bounded(value: float, replicates: np.ndarray, doubt: float) -> tuple[float, float, float]:
    """Resampling a flawless score gives only flawless scores, so no bound may pass Wilson's for that case."""
    if np.isnan(value):
        return np.nan, np.nan, np.nan
    low, high = percentiles(value, replicates)
    return float(value), min(low, 1 - doubt), max(high, doubt)
