"""Logistic regression, as the plain baselines use it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from raypath.evaluation.metrics import log_loss
from raypath.storage.files import Arrays

# Rows have a length near 1, so useful values of C lie above scikit-learn's default.
CHOICES_OF_C = (0.1, 1, 10, 100, 1000)
_INNER_FOLDS = 3


@dataclass(frozen=True)
class Linear:
    """Weights (classes, features) and a bias per class."""

    weights: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(cls, rows: Any, labels: np.ndarray, classes: int, c: float) -> "Linear":
        """Fits dense or sparse rows with balanced classes."""
        counts = np.bincount(labels, minlength=classes)
        weights, bias = np.zeros((classes, rows.shape[1])), np.where(counts > 0, 0, -np.inf)
        if np.count_nonzero(counts) > 1 and rows.shape[1]:
            solved = LogisticRegression(C=c, class_weight="balanced", max_iter=2000).fit(rows, labels)
            scored = solved.classes_[-len(solved.coef_) :]  # with two classes, only the second has weights
            weights[scored], bias[scored] = solved.coef_, solved.intercept_
        return cls(weights, bias)

    def __call__(self, rows: Any) -> np.ndarray:
        return softmax(self.logits(rows), axis=1)

    def logits(self, rows: Any) -> np.ndarray:
        return rows @ self.weights.T + self.bias

    def state(self) -> Arrays:
        return {"weights": self.weights, "bias": self.bias}

    @classmethod
    def restore(cls, state: Arrays) -> "Linear":
        return cls(state["weights"], state["bias"])


def inner_folds(labels: np.ndarray, seed: int, groups: Sequence[str] = ()) -> list[tuple[np.ndarray, np.ndarray]]:
    """Kept and held-out rows, or none if there are too few. A class too small to divide is always kept."""
    usable = np.flatnonzero(np.bincount(labels)[labels] >= _INNER_FOLDS)
    has_twins = len(set(groups)) < len(groups)
    names = np.array(groups) if has_twins else np.arange(len(labels))
    if len(set(labels[usable])) < 2 or len(set(names[usable])) < _INNER_FOLDS:
        return []
    splitter = (StratifiedGroupKFold if has_twins else StratifiedKFold)(_INNER_FOLDS, shuffle=True, random_state=seed)
    splits = splitter.split(usable, labels[usable], names[usable] if has_twins else None)
    folds = [(np.flatnonzero(~np.isin(names, names[usable[held]])), usable[held]) for _, held in splits]
    return [(kept, held) for kept, held in folds if len(held) and set(labels[kept]) == set(labels)]


def choose_c(rows: Any, labels: np.ndarray, classes: int, seed: int, groups: Sequence[str]) -> float:
    """The strength of regularisation with the least loss in inner cross-validation."""
    folds = inner_folds(labels, seed, groups)

    def loss(c: float) -> float:
        return sum(
            log_loss(labels[held], Linear.fit(rows[kept], labels[kept], classes, c)(rows[held])) for kept, held in folds
        )

    return min(CHOICES_OF_C, key=loss) if folds else CHOICES_OF_C[len(CHOICES_OF_C) // 2]
