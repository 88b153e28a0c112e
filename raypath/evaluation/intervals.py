"""95% intervals, from resampling patients or hospitals and from the spread between repeats."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raypath.evaluation.cell_metrics import CellPredictions
from raypath.evaluation.metrics import CLASS_METRICS, METRICS, Predictions, defined_mean
from raypath.evaluation.resampling import Units, mean_over_repeats
from raypath.evaluation.uncertainty import Uncertainty, Z

Scored = Predictions | CellPredictions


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
    """One model's scores, as the mean of its repeats, and the same on resamples.

    With one seed, all models see the same resamples and can be paired. Scores of cells are resampled by patient.

    Attributes:
        repeats: What the model said in each repeat.
        predictions: What it said of the patients in the first.
        units: What is resampled: patients, and then hospitals if the split is by hospital.
        by_repeat: Each metric in each repeat, with repeats along the last axis.
        replicates: For each of `units`, each metric on each resample.
    """

    def __init__(self, repeats: Sequence[Scored], classes: Sequence[str], seed: int) -> None:
        self.repeats, self._classes = repeats, classes
        self._patients = [repeat.patients if isinstance(repeat, CellPredictions) else repeat for repeat in repeats]
        self.predictions = first = self._patients[0]
        self._sizes = np.bincount(first.labels, minlength=first.classes)
        self._calls = np.bincount(first.predicted, minlength=first.classes)
        scored = [repeat.scores() for repeat in repeats]
        self.by_repeat = {metric: np.stack([found[metric][0] for found in scored], -1) for metric in scored[0]}
        self.values = {metric: defined_mean(values) for metric, values in self.by_repeat.items()}
        self.units = Units.of(self._patients)
        scorers = [repeat.scores for repeat in repeats]
        self.replicates = [mean_over_repeats(scorers, units, units.resamples(seed)) for units in self.units]

    @cached_property
    def fold_sizes(self) -> np.ndarray:
        """The number of test patients in each fold of each repeat."""
        return np.concatenate([np.unique(patients.folds, return_counts=True)[1] for patients in self._patients])

    @cached_property
    def by_fold(self) -> dict[str, np.ndarray]:
        """Each overall metric in each fold of each repeat."""
        scored = [
            repeat.scores((np.unique(patients.folds)[:, None] == patients.folds).astype(float))
            for repeat, patients in zip(self.repeats, self._patients, strict=True)
        ]
        return {metric: np.concatenate([found[metric] for found in scored]) for metric in METRICS}

    def estimates(self) -> list[Estimate]:
        """Every overall metric."""
        return [self.estimate(metric) for metric in METRICS]

    def estimate(self, metric: str) -> Estimate:
        """One overall metric."""
        replicates = [found[metric] for found in self.replicates]
        uncertainty = Uncertainty.of(self.units, replicates, self.by_repeat[metric])
        return Estimate(metric, *_bounded(uncertainty, self.doubt(metric)), self._counted(metric), self.note(metric))

    def class_estimates(self, label: int) -> list[Estimate]:
        """One class's metrics against the rest."""
        size, estimates = int(self._sizes[label]), []
        for metric in CLASS_METRICS:
            replicates = [found[f"class_{metric}"][:, label] for found in self.replicates]
            uncertainty = Uncertainty.of(self.units, replicates, self.by_repeat[f"class_{metric}"][label])
            reason = "no fold tests both it and another class" if size else "it has no test patient"
            note = f"undefined: {reason}" if np.isnan(uncertainty.value) else ""
            doubt = _doubt(self._trials(metric)[label])
            estimates.append(Estimate(metric, *_bounded(uncertainty, doubt), size, note))
        return estimates

    def _counted(self, metric: str) -> int:
        """How many patients a metric rests on. For an undefined one, how many were tested."""
        if metric == "auc" and np.isfinite(self.values["auc"]):
            ranked = [patients.patient_keys[patients.counts_for_auc] for patients in self._patients]
            return len(np.unique(np.concatenate(ranked)))
        return self.units[0].count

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
        """Why a metric is undefined, or which classes and patients it leaves out."""
        if metric == "accuracy":
            return ""
        undefined = np.isnan(self.values["class_recall" if metric == "balanced_accuracy" else f"class_{metric}"])
        if metric == "auc" and undefined.all():
            return "undefined: no fold has test patients of two classes"
        if (positive := self.predictions.positive) is not None and self._describes_positive(metric):
            return f"undefined: no test patient is {self._classes[positive]}" if undefined[positive] else ""
        notes = []
        if left_out := [name for name, lacking in zip(self._classes, undefined, strict=True) if lacking]:
            notes.append(f"leaves out {', '.join(left_out)}: too few test patients")
        if unranked := self.units[0].count - self._counted(metric):
            notes.append(f"leaves out {unranked:,} of the test patients: their folds test only one class")
        return "; ".join(notes)

    def _describes_positive(self, metric: str) -> bool:
        return self.predictions.positive is not None and metric in ("precision", "recall", "f1")


def _doubt(trials: float) -> float:
    """The width of Wilson's interval when every trial succeeds."""
    return float(Z**2 / (trials + Z**2))


def _bounded(uncertainty: Uncertainty, doubt: float) -> tuple[float, float, float]:
    """Resampling a flawless score gives only flawless scores, so no bound may pass Wilson's for that case."""
    if np.isnan(uncertainty.value):
        return np.nan, np.nan, np.nan
    low, high = uncertainty.interval()
    return uncertainty.value, max(0, min(low, 1 - doubt)), min(1, max(high, doubt))
