"""Scores of cells, with patients as the unit that is resampled.

Cells are reduced to what each patient contributes, so a resample costs the same however many cells there are.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.stats import rankdata

from raypath.evaluation.metrics import METRICS, Predictions, defined_mean, scores


@dataclass(frozen=True)
class CellPredictions:
    """One model's answers for the cells of those test patients who have any.

    Attributes:
        patients: Its answers for the patients themselves.
        counts: How many cells each has.
        probabilities: (cells, classes), patient after patient.
        ranks: The same as ranks within a fold, which two models can swap.
    """

    patients: Predictions
    counts: np.ndarray
    probabilities: np.ndarray
    ranks: np.ndarray

    @classmethod
    def of(cls, patients: Predictions, counts: np.ndarray, probabilities: np.ndarray) -> "CellPredictions":
        ranks = np.empty(probabilities.shape, np.float32)
        for fold in np.unique(patients.folds):
            own = (patients.folds == fold).repeat(counts)
            ranks[own] = rankdata(probabilities[own], axis=0)
        return cls(patients, counts, probabilities, ranks)

    def scores(self, weights: np.ndarray | None = None) -> dict[str, np.ndarray]:
        """Every overall metric for each row of `weights` (resamples, patients). By default each counts once."""
        patients, classes = self.patients, self.patients.classes
        weights = np.ones((1, len(self.counts))) if weights is None else weights
        # A row for each patient and class stands for all that patient's cells that were called that class.
        called = np.tile(np.eye(classes), (len(self.counts), 1))
        rows = Predictions(patients.labels.repeat(classes), called, patients.folds.repeat(classes), patients.positive)
        found = scores(rows, weights.repeat(classes, 1) * self._calls, auc=False)
        found["class_auc"] = np.stack([self._auc(label, weights) for label in range(classes)], 1)
        return found | {"auc": defined_mean(found["class_auc"])}

    def among(self, rows: np.ndarray) -> "CellPredictions":
        """Only the cells of the patients for whom `rows` is true."""
        cells = rows.repeat(self.counts)
        return CellPredictions.of(self.patients.among(rows), self.counts[rows], self.probabilities[cells])

    def confusion(self) -> np.ndarray:
        """Cells by their patient's label (rows) and the class that they were called (columns)."""
        classes = self.patients.classes
        counts = np.zeros((classes, classes), int)
        np.add.at(counts, self.patients.labels, self._calls.reshape(-1, classes))
        return counts

    @cached_property
    def _owners(self) -> np.ndarray:
        return np.arange(len(self.counts)).repeat(self.counts)

    @cached_property
    def _calls(self) -> np.ndarray:
        classes = self.patients.classes
        return np.bincount(self._owners * classes + self.probabilities.argmax(1), minlength=len(self.counts) * classes)

    @cached_property
    def _wins(self) -> np.ndarray:
        """How often a patient's cell outranks, for their own class, one of another class in their fold (patients²)."""
        labels, folds = self.patients.labels, self.patients.folds
        wins = np.zeros((len(labels), len(labels)))
        ranks = [np.sort(own, axis=0).T.copy() for own in np.split(self.ranks, self.counts.cumsum()[:-1])]
        for one, other in np.argwhere((folds[:, None] == folds) & (labels[:, None] != labels)):
            own, against = ranks[one][labels[one]], ranks[other][labels[one]]
            wins[one, other] = (against.searchsorted(own).sum() + against.searchsorted(own, "right").sum()) / 2
        return wins

    def _auc(self, label: int, weights: np.ndarray) -> np.ndarray:
        per_fold, sizes = [], []
        for fold in np.unique(self.patients.folds):
            within = self.patients.folds == fold
            own, rest = within & (self.patients.labels == label), within & (self.patients.labels != label)
            pairs = (weights[:, own] @ self.counts[own]) * (weights[:, rest] @ self.counts[rest])
            wins = (weights[:, own] @ self._wins[np.ix_(own, rest)] * weights[:, rest]).sum(1)
            per_fold.append(wins / np.where(pairs > 0, pairs, np.nan))
            sizes.append(weights[:, within].sum(1))
        return defined_mean(np.stack(per_fold, 1), np.stack(sizes, 1))


def differences_if_swapped(
    first: CellPredictions, second: CellPredictions
) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """A function that gives each metric's difference when the models swap all cells of some patients.

    It takes which patients are not swapped (swaps, patients).
    """
    both = CellPredictions(
        first.patients.beside(second.patients),
        np.tile(first.counts, 2),
        np.vstack([first.probabilities, second.probabilities]),
        np.vstack([first.ranks, second.ranks]),
    )

    def differences(kept: np.ndarray) -> dict[str, np.ndarray]:
        weights = np.hstack([kept, ~kept], dtype=float)
        one, other = both.scores(weights), both.scores(1 - weights)
        return {metric: one[metric] - other[metric] for metric in METRICS}

    return differences
