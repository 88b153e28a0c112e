"""Scores of predictions, computed for many weightings of the patients at once.

A bootstrap resample is a row of counts, so one pass of matrix arithmetic scores thousands of them. NaN means undefined.
"""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

METRICS = ("accuracy", "balanced_accuracy", "precision", "recall", "f1", "auc")


@dataclass(frozen=True)
class Predictions:
    """One model's answers for test patients.

    Attributes:
        labels: (patients,).
        probabilities: (patients, classes).
        folds: Which fitted model scored each patient (patients,).
        positive: The class that precision, recall and F1 describe. Without it they are macro averages.
    """

    labels: np.ndarray
    probabilities: np.ndarray
    folds: np.ndarray
    positive: int | None = None

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(1)

    @property
    def classes(self) -> int:
        return self.probabilities.shape[1]


def scores(predictions: Predictions, counts: np.ndarray | None = None) -> dict[str, np.ndarray]:
    """Every metric for each row of `counts` (resamples, patients). By default each patient counts once."""
    if counts is None:
        counts = np.ones((1, len(predictions.labels)))
    by_class = class_scores(predictions, counts)

    def overall(metric: str) -> np.ndarray:
        return (
            _defined_mean(by_class[metric])
            if predictions.positive is None
            else by_class[metric][:, predictions.positive]
        )

    return {
        "accuracy": counts @ (predictions.predicted == predictions.labels) / counts.sum(1),
        "balanced_accuracy": _defined_mean(by_class["recall"]),
        **{metric: overall(metric) for metric in ("precision", "recall", "f1")},
        "auc": _defined_mean(by_class["auc"]),
    }


def class_scores(predictions: Predictions, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Precision, recall, F1 and one-against-rest AUC, each (resamples, classes). A class without patients has none."""
    one_hot = np.eye(predictions.classes)
    truth, called = one_hot[predictions.labels], one_hot[predictions.predicted]
    hits, calls, patients = counts @ (truth * called), counts @ called, counts @ truth
    patients[patients == 0] = np.nan
    return {
        "precision": np.where(np.isnan(patients), np.nan, hits / np.maximum(calls, 1)),
        "recall": hits / patients,
        "f1": 2 * hits / (calls + patients),
        "auc": np.stack([_auc_within_folds(predictions, label, counts) for label in range(predictions.classes)], 1),
    }


def macro_f1(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """F1 averaged over the classes that have patients."""
    return float(scores(Predictions(labels, probabilities, np.zeros(len(labels))))["f1"][0])


def log_loss(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Mean cross-entropy."""
    return float(-np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 1e-12)).mean())


def _auc_within_folds(predictions: Predictions, label: int, counts: np.ndarray) -> np.ndarray:
    """Different folds' models score on different scales, so only patients of one fold are ranked together."""
    per_fold = []
    for fold in np.unique(predictions.folds):
        rows = predictions.folds == fold
        per_fold.append(
            _auc(predictions.probabilities[rows, label], predictions.labels[rows] == label, counts[:, rows])
        )
    return _defined_mean(np.stack(per_fold, 1))


def _auc(score: np.ndarray, is_positive: np.ndarray, counts: np.ndarray) -> np.ndarray:
    ranks = np.unique(score, return_inverse=True)[1]
    by_rank = sparse.csr_array((np.ones(len(score)), (np.arange(len(score)), ranks)))
    positives, negatives = (counts * is_positive) @ by_rank, (counts * ~is_positive) @ by_rank
    pairs = positives.sum(1) * negatives.sum(1)
    wins = (positives * (negatives.cumsum(1) - negatives / 2)).sum(1)
    return wins / np.where(pairs > 0, pairs, np.nan)


def _defined_mean(values: np.ndarray) -> np.ndarray:
    defined = np.isfinite(values).sum(1)
    return np.nansum(values, axis=1) / np.where(defined > 0, defined, np.nan)
