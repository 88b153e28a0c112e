"""Scores of predictions, computed for many weightings of the patients at once.

A bootstrap resample is a row of counts, so one pass of matrix arithmetic scores thousands of them. NaN means undefined.
"""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np
from scipy import sparse

Metric = Literal["accuracy", "balanced_accuracy", "precision", "recall", "f1", "auc"]
METRICS: tuple[str, ...] = get_args(Metric)
CLASS_METRICS = ("precision", "recall", "f1", "auc")


@dataclass(frozen=True)
class Predictions:
    """One model's answers for the test patients of one repeat.

    Attributes:
        labels: (patients,).
        probabilities: (patients, classes).
        folds: Which fitted model scored each patient (patients,).
        positive: The class that precision, recall and F1 describe. Without it they are macro averages.
        ids: The patients' ids, which match them between repeats. Without them, rows are matched by position.
        hospitals: Each patient's hospital, given only if the split is by hospital. Hospitals are then resampled.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    folds: np.ndarray
    positive: int | None = None
    ids: np.ndarray | None = None
    hospitals: np.ndarray | None = None

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    @property
    def classes(self) -> int:
        return self.probabilities.shape[1]

    @property
    def patient_keys(self) -> np.ndarray:
        """What tells the patients apart: their ids, or else their positions."""
        return np.arange(len(self.labels)) if self.ids is None else self.ids

    @property
    def counts_for_auc(self) -> np.ndarray:
        """Whether each patient's fold also tests another class, without which they cannot be ranked."""
        mixed = [fold for fold in np.unique(self.folds) if np.ptp(self.labels[self.folds == fold]) > 0]
        return np.isin(self.folds, mixed)

    def among(self, rows: np.ndarray) -> "Predictions":
        """Only some of the patients."""
        hospitals = None if self.hospitals is None else self.hospitals[rows]
        return Predictions(
            self.labels[rows],
            self.probabilities[rows],
            self.folds[rows],
            self.positive,
            self.patient_keys[rows],
            hospitals,
        )

    def pooled(self) -> "Predictions":
        """The same answers as if one model had given them all, so that AUC ranks patients across folds."""
        return replace(self, folds=np.zeros(len(self.labels)))

    def beside(self, other: "Predictions") -> "Predictions":
        """Every patient twice: with these answers, then with another model's."""
        probabilities = np.vstack([self.probabilities, other.probabilities])
        return Predictions(np.tile(self.labels, 2), probabilities, np.tile(self.folds, 2), self.positive)

    def scores(self, counts: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Every metric for each row of `counts` (resamples, patients)."""
        return scores(self, counts)


def scores(predictions: Predictions, counts: np.ndarray | None = None, *, auc: bool = True) -> dict[str, np.ndarray]:
    """Every metric for each row of `counts` (resamples, patients). By default each patient counts once.

    Beside each overall metric (resamples,), `class_<metric>` has one per class (resamples, classes), where a class
    without patients has none. `auc=False` leaves out the costly one.
    """
    if counts is None:
        counts = np.ones((1, len(predictions.labels)))
    one_hot = np.eye(predictions.classes)
    truth, called = one_hot[predictions.labels], one_hot[predictions.predicted]
    hits, calls, patients = np.split(counts @ np.hstack([truth * called, called, truth]), 3, axis=1)
    everybody = patients.sum(1)
    found = {"accuracy": hits.sum(1) / np.where(everybody > 0, everybody, np.nan)}
    patients[patients == 0] = np.nan
    by_class = {
        "precision": np.where(np.isnan(patients), np.nan, hits / np.maximum(calls, 1)),
        "recall": hits / patients,
        "f1": 2 * hits / (calls + patients),
    }
    if auc:
        by_class["auc"] = np.stack([_auc_within_folds(predictions, c, counts) for c in range(predictions.classes)], 1)
    found["balanced_accuracy"] = defined_mean(by_class["recall"])
    for metric, values in by_class.items():
        is_macro = predictions.positive is None or metric == "auc"
        found[metric] = defined_mean(values) if is_macro else values[:, predictions.positive]
        found[f"class_{metric}"] = values
    return found


def log_loss(labels: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Mean cross-entropy."""
    losses = -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-12))
    return float(np.average(losses, weights=weights))


def balancing_weights(labels: np.ndarray) -> np.ndarray:
    """A weight for each patient, by which all classes count alike. Their mean is 1."""
    sizes = np.bincount(labels)
    return len(labels) / (np.count_nonzero(sizes) * sizes[labels])


def _auc_within_folds(predictions: Predictions, label: int, counts: np.ndarray) -> np.ndarray:
    """The folds' AUCs, each weighted by its patients. Different folds' models score on different scales."""
    aucs, sizes = [], []
    for fold in np.unique(predictions.folds):
        rows = predictions.folds == fold
        fold_counts = counts[:, rows]
        aucs.append(_auc(predictions.probabilities[rows, label], predictions.labels[rows] == label, fold_counts))
        sizes.append(fold_counts.sum(1))
    return defined_mean(np.stack(aucs, 1), np.stack(sizes, 1))


def _auc(score: np.ndarray, is_positive: np.ndarray, counts: np.ndarray) -> np.ndarray:
    ranks = np.unique(score, return_inverse=True)[1]
    by_rank = sparse.csr_array((np.ones(len(score)), (np.arange(len(score)), ranks)))
    positives, negatives = (counts * is_positive) @ by_rank, (counts * ~is_positive) @ by_rank
    pairs = positives.sum(1) * negatives.sum(1)
    wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return wins / np.where(pairs > 0, pairs, np.nan)


def defined_mean(values: np.ndarray, weights: np.ndarray | float = 1) -> np.ndarray:
    """The weighted mean of the defined values along the last axis."""
    total = (np.isfinite(values) * weights).sum(-1)
    return np.nansum(values * weights, axis=-1) / np.where(total > 0, total, np.nan)
