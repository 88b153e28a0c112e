"""Which test patients are worth a reader's time."""

import numpy as np

from raypath.evaluation.metrics import Predictions


def confident_errors(predictions: Predictions, most: int) -> np.ndarray:
    """The rows of at most `most` wrong answers, the most confident first."""
    rows = _by_confidence(predictions)
    return rows[predictions.predicted[rows] != predictions.labels[rows]][:most]


def worth_a_page(predictions: Predictions, most: int) -> np.ndarray:
    """At most `most` rows: the confident errors, then the most confident right answer of each class.

    Where there is not room for all, the errors get at least half.
    """
    rows = _by_confidence(predictions)
    right = rows[predictions.predicted[rows] == predictions.labels[rows]]
    examples = right[np.sort(np.unique(predictions.labels[right], return_index=True)[1])]
    errors = confident_errors(predictions, most - min(len(examples), most // 2))
    return np.concatenate([errors, examples])[:most]


def _by_confidence(predictions: Predictions) -> np.ndarray:
    return np.argsort(-predictions.probabilities.max(1), kind="stable")
