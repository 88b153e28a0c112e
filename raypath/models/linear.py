"""Logistic regression, as the plain baselines use it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

from raypath.evaluation.metrics import log_loss
from raypath.storage.files import Arrays

# Rows have a length near 1, so useful values of C lie above scikit-learn's default.
_CHOICES_OF_C = (0.1, 1, 10, 100, 1000)
_FALLBACK_C = 10
_INNER_FOLDS = 3


@dataclass(frozen=True)
class Linear:
    """Weights (classes, features) and a bias per class."""

    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(cls, rows: Any, labels: np.ndarray, classes: int, c: float | None, seed: int) -> "Linear":
        """Fits dense or sparse rows with balanced classes. Without `c`, inner cross-validation chooses it."""
        counts = np.bincount(labels, minlength=classes)
        weights, bias = np.zeros((classes, rows.shape[1])), np.where(counts > 0, 0, -np.inf)
        if np.count_nonzero(counts) > 1 and rows.shape[1]:
            c = c or _choose_c(rows, labels, classes, seed)
            solved = LogisticRegression(C=c, class_weight="balanced", max_iter=2000).fit(rows, labels)
            scored = solved.classes_[-len(solved.coef_) :]  # with two classes, only the second has weights
            weights[scored], bias[scored] = solved.coef_, solved.intercept_
        return cls(weights, bias)

    def __call__(self, rows: Any) -> np.ndarray:
        return softmax(rows @ self.weights.T + self.bias, axis=1)

    def state(self) -> Arrays:
        return {"weights": self.weights, "bias": self.bias}

    @classmethod
    def restore(cls, state: Arrays) -> "Linear":
        return cls(state["weights"], state["bias"])


def _choose_c(rows: Any, labels: np.ndarray, classes: int, seed: int) -> float:
    usable = np.flatnonzero(np.bincount(labels)[labels] >= _INNER_FOLDS)
    rows, labels = rows[usable], labels[usable]
    if len(set(labels)) < 2:
        return _FALLBACK_C
    folds = list(StratifiedKFold(_INNER_FOLDS, shuffle=True, random_state=seed).split(rows, labels))

    def loss(c: float) -> float:
        return sum(
            log_loss(labels[held], Linear.fit(rows[kept], labels[kept], classes, c, seed)(rows[held]))
            for kept, held in folds
        )

    return min(_CHOICES_OF_C, key=loss)
