"""From a patient's cells to the patient: the share of cells called each class, against a threshold."""

import numpy as np

EVEN = 0.5


def cell_shares(probabilities: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Each patient's share of cells that are called each class (patients, classes). `counts` are their cells."""
    calls = np.zeros((len(counts), probabilities.shape[1]))
    np.add.at(calls, (np.repeat(np.arange(len(counts)), counts), probabilities.argmax(1)), 1)
    return calls / np.maximum(counts, 1)[:, None]


def choose_threshold(shares: np.ndarray, labels: np.ndarray) -> float:
    """The second class's share that best separates two classes, in the middle of the widest such gap.

    It is one half unless some threshold beats chance on these patients, and with more than two classes.
    """
    if shares.shape[1] != 2 or len(set(labels.tolist())) < 2:
        return EVEN
    seen = np.unique(shares[:, 1])
    cuts = (seen[1:] + seen[:-1]) / 2
    above = shares[:, 1] > cuts[:, None]
    gains = above[:, labels == 1].mean(1) - above[:, labels == 0].mean(1)
    return float(cuts[np.lexsort((np.diff(seen), gains.round(9)))[-1]]) if (gains > 0).any() else EVEN


def patient_scores(shares: np.ndarray, threshold: float) -> np.ndarray:
    """Shares stretched so that the threshold falls at one half, where every model's classes part."""
    if shares.shape[1] != 2:
        return shares
    second = np.interp(shares[:, 1], [0, threshold, 1], [0, EVEN, 1])
    return np.column_stack([1 - second, second])
