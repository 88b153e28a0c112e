"""Logistic regression."""

import numpy as np

from raypath.models.classical.learners.base import Examples
from raypath.models.classical.linear import Linear
from raypath.storage.files import Arrays


def fit(examples: Examples, c: float) -> Arrays:
    """Fits a logistic regression. `c` is divided among augmented copies, so that they do not weaken the penalty."""
    rows, labels, _ = examples.flat()
    return Linear.fit(rows, labels, examples.classes, c / len(examples.rows)).state()


def scores(fitted: Arrays, rows: np.ndarray) -> np.ndarray:
    """Returns each class's logit."""
    return Linear.restore(fitted).logits(rows)
