"""Turns predictions for cells into one for their patient: the share of cells called each class, against a threshold."""

import numpy as np

DEFAULT_THRESHOLD = 0.5


def cell_shares(probabilities: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns each patient's share of cells called each class (patients, classes). `counts` is cells per patient."""
    calls = np.zeros((len(counts), probabilities.shape[1]))
    np.add.at(calls, (np.repeat(np.arange(len(counts)), counts), probabilities.argmax(1)), 1)
    return calls / np.maximum(counts, 1)[:, None]


def choose_threshold(shares: np.ndarray, labels: np.ndarray) -> float:
    """Returns the threshold on the second class's share of cells that best separates two classes of patients.

    Among equally good thresholds, it is the middle of the widest gap between patients. It is one half if no threshold
    beats chance on these patients, or if there are more than two classes.
    """
    if shares.shape[1] != 2 or len(set(labels.tolist())) < 2:
        return DEFAULT_THRESHOLD
    distinct_shares = np.unique(shares[:, 1])
    thresholds = (distinct_shares[1:] + distinct_shares[:-1]) / 2
    above = shares[:, 1] > thresholds[:, None]
    gains = above[:, labels == 1].mean(1) - above[:, labels == 0].mean(1)
    if not (gains > 0).any():
        return DEFAULT_THRESHOLD
    by_gain_then_gap = np.lexsort((np.diff(distinct_shares), gains.round(9)))
    return float(thresholds[by_gain_then_gap[-1]])


def patient_scores(shares: np.ndarray, threshold: float) -> np.ndarray:
    """Rescales two classes' shares so that the threshold falls at one half, where every model divides the classes."""
    if shares.shape[1] != 2:
        return shares
    second = np.interp(shares[:, 1], [0, threshold, 1], [0, DEFAULT_THRESHOLD, 1])
    return np.column_stack([1 - second, second])
