"""What a learner is given, and what it must do."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from raypath.storage.files import Arrays


@dataclass(frozen=True)
class Examples:
    """Training patients.

    Attributes:
        rows: Their rows and then each set of augmented copies (1 + copies, patients, width).
        labels: From 0 to `classes`, all of which occur.
        widths: How many columns each input has.
    """

    rows: np.ndarray
    labels: np.ndarray
    classes: int
    widths: Sequence[int]
    seed: int
    threads: int

    def among(self, patients: np.ndarray) -> "Examples":
        return replace(self, rows=self.rows[:, patients], labels=self.labels[patients])

    def flat(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All rows, their labels, and weights by which classes count alike and a patient's copies count as one."""
        labels = np.tile(self.labels, len(self.rows))
        return np.vstack(list(self.rows)), labels, len(self.labels) / (self.classes * np.bincount(labels)[labels])

    def column_weights(self) -> np.ndarray:
        """With these chances, a tree's random columns come from each input equally often. The least is 1."""
        return np.repeat(max(self.widths) / np.maximum(self.widths, 1), self.widths)


@dataclass(frozen=True)
class Learner:
    """Two functions, and the settings to try.

    Attributes:
        fit: Takes `Examples` and one value of each choice.
        scores: From what was fitted and rows, a score for each class.
        choices: The middle one serves where there are too few patients to try them.
        is_calibrated: Whether the scores are log probabilities as they are.
    """

    fit: Callable[..., Arrays]
    scores: Callable[[Arrays, np.ndarray], np.ndarray]
    choices: dict[str, Sequence[Any]]
    is_calibrated: bool = False
