"""Paired differences between models that scored the same patients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest, rankdata

from raypath.evaluation import cell_metrics
from raypath.evaluation.intervals import Bootstrap, chunk_sizes, percentiles
from raypath.evaluation.metrics import METRICS, Predictions, scores

PERMUTATIONS = 4000
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Difference:
    """One model's metric less another's, with its interval and an uncorrected two-sided p-value."""

    metric: str
    difference: float
    low: float
    high: float
    p: float
    note: str = ""


def differences(model: Bootstrap, against: Bootstrap, seed: int) -> list[Difference]:
    """Patients' accuracy gets the exact McNemar test, and the rest a test that swaps two answers per patient."""
    rng, patients = np.random.default_rng(seed), len(model.predictions.labels)
    kept = (rng.integers(2, size=(rows, patients), dtype=bool) for rows in chunk_sizes(PERMUTATIONS, 2 * patients))
    if model.cells and against.cells:
        swapped = cell_metrics.differences_if_swapped(model.cells, against.cells, kept)
    else:
        swapped = _differences_if_swapped(model.predictions, against.predictions, kept)
    found = []
    for metric in METRICS:
        difference = float(model.values[metric] - against.values[metric])
        if np.isnan(difference):
            found.append(Difference(metric, np.nan, np.nan, np.nan, np.nan, model.note(metric)))
            continue
        low, high = percentiles(difference, model.replicates[metric] - against.replicates[metric])
        # Two models may differ on a kind of patient too rare to have been seen, which no resample can show.
        doubt = min(model.doubt(metric), against.doubt(metric))
        low, high = max(-1, min(low, difference - doubt)), min(1, max(high, difference + doubt))
        if metric == "accuracy" and not model.cells:
            p = mcnemar(model.predictions, against.predictions)
        else:
            p = (1 + np.sum(np.abs(swapped[metric]) >= abs(difference) - _ROUNDING)) / (1 + PERMUTATIONS)
        found.append(Difference(metric, difference, low, high, float(p)))
    return found


def mcnemar(first: Predictions, second: Predictions) -> float:
    """The exact test on the patients that only one of two models gets right."""
    right, other_right = first.predicted == first.labels, second.predicted == second.labels
    discordant = int((right != other_right).sum())
    return binomtest(int((right & ~other_right).sum()), discordant).pvalue if discordant else 1.0


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Corrects a family of p-values. Undefined ones stay so, and do not count."""
    corrected = np.array(p_values, float)
    order = np.argsort(corrected)[: np.isfinite(corrected).sum()]
    corrected[order] = np.minimum(1, np.maximum.accumulate(corrected[order] * np.arange(len(order), 0, -1)))
    return corrected


def _differences_if_swapped(
    first: Predictions, second: Predictions, kept: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """Lists every patient twice, once per model, so that a swap is a choice of which copy counts."""
    both, auc_parts, chunks = first.beside(second), auc_difference_by_patient(first, second), []
    for own in kept:
        counts = np.hstack([own, ~own], dtype=float)
        one, other = scores(both, counts, auc=False), scores(both, 1 - counts, auc=False)
        chunk = {metric: one[metric] - other[metric] for metric in METRICS if metric != "auc"}
        chunks.append(chunk | {"auc": counts @ np.concatenate([auc_parts, -auc_parts])})
    return {metric: np.concatenate([chunk[metric] for chunk in chunks]) for metric in METRICS}


def auc_difference_by_patient(first: Predictions, second: Predictions) -> np.ndarray:
    """Parts that add up to the difference in AUC. Swapping a patient's two ranks turns the sign of their part.

    Ranks are swapped, not probabilities, since two models' probabilities need not be on one scale.
    """
    by_class = []
    for label in range(first.classes):
        parts, folds = np.zeros(len(first.labels)), 0
        for fold in np.unique(first.folds):
            rows = np.flatnonzero(first.folds == fold)
            is_positive = first.labels[rows] == label
            if pairs := is_positive.sum() * (~is_positive).sum():
                folds += 1
                ranks = rankdata([model.probabilities[rows, label] for model in (first, second)], axis=1)
                for side, sign in ((is_positive, 1), (~is_positive, -1)):
                    others = np.sort(ranks[:, ~side], axis=None)
                    twice_below = others.searchsorted(ranks[:, side]) + others.searchsorted(ranks[:, side], "right")
                    parts[rows[side]] = sign * (twice_below[0] - twice_below[1]) / (4 * pairs)
        if folds:
            by_class.append(parts / folds)
    return np.mean(by_class, axis=0) if by_class else np.zeros(len(first.labels))
