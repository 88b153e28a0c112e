"""The interface of a classical learner, and its training data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raypath.storage.files import Arrays


@dataclass(frozen=True)
class Examples:
    """Training patients.

    Attributes:
        rows: The patients' rows, then each set of augmented copies (1 + copies, patients, width).
        labels: From 0 to `classes - 1`. Every class occurs.
        widths: How many columns each input has.
    """

    rows: np.ndarray
    labels: np.ndarray
    classes: int
    widths: Sequence[int]
    seed: int
    threads: int

    def among(self, patients: np.ndarray) -> "Examples":
        """Returns the examples of only these patients."""
        return replace(self, rows=self.rows[:, patients], labels=self.labels[patients])

    def flat(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns all rows, their labels, and weights that balance classes and count a patient's copies as one."""
        labels = np.tile(self.labels, len(self.rows))
        weights = len(self.labels) / (self.classes * np.bincount(labels)[labels])
        return np.vstack(list(self.rows)), labels, weights

    def column_weights(self) -> np.ndarray:
        """Returns weights with which a tree's random columns come from each input equally often. The least is 1."""
        return np.repeat(max(self.widths) / np.maximum(self.widths, 1), self.widths)


@dataclass(frozen=True)
class Learner:
    """A learner's functions to fit and to score, and the hyperparameters to try.

    Attributes:
        fit: Takes `Examples` and one value of each choice.
        scores: Takes the result of `fit` and some rows, and returns a score for each class.
        choices: Each hyperparameter's values. The middle choice is used if patients are too few to compare them.
        is_calibrated: Whether the scores are log probabilities as they are.
    """

    fit: Callable[..., Arrays]
    scores: Callable[[Arrays, np.ndarray], np.ndarray]
    choices: dict[str, Sequence[Any]]
    is_calibrated: bool = False
