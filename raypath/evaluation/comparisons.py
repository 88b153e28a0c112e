"""Paired differences between models that scored the same patients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import binomtest, rankdata

from raypath.evaluation import cell_metrics
from raypath.evaluation.cell_metrics import CellPredictions
from raypath.evaluation.intervals import Bootstrap, Scored
from raypath.evaluation.metrics import METRICS, Predictions, scores
from raypath.evaluation.resampling import PERMUTATIONS, mean_over_repeats
from raypath.evaluation.uncertainty import Uncertainty

_ROUNDING = 1e-12


@dataclass(frozen=True)
class Difference:
    """One model's metric minus another's, with its interval and an uncorrected two-sided p-value."""

    metric: str
    difference: float
    low: float
    high: float
    p: float
    note: str = ""


def differences(model: Bootstrap, against: Bootstrap, seed: int, *, is_seeded: bool = False) -> list[Difference]:
    """Returns each metric's difference, with a permutation test that swaps the two models' predictions by patient.

    `is_seeded` says that one of the models is a network, whose training is random. With a single repeat, the spread
    between folds is then the only measure of that randomness.
    """
    patients = model.units[0]
    swap_scorers = [_swap_scorer(first, second) for first, second in zip(model.repeats, against.repeats, strict=True)]
    swapped = mean_over_repeats(swap_scorers, patients, patients.swaps(seed))
    of_cells = isinstance(model.repeats[0], CellPredictions)
    has_exact_test = len(model.repeats) == 1 and not of_cells
    results = []
    for metric in METRICS:
        uncertainty = _difference_uncertainty(model, against, metric, is_seeded=is_seeded)
        difference = uncertainty.value
        if np.isnan(difference):
            results.append(Difference(metric, np.nan, np.nan, np.nan, np.nan, model.note(metric)))
            continue
        low, high = uncertainty.interval()
        if not of_cells:
            # Two models may differ on a kind of patient too rare to have been seen, which no resample can show.
            # Cells need no such bound: each patient's difference is graded, not just a right or wrong call.
            margin = min(model.perfect_score_margin(metric), against.perfect_score_margin(metric))
            low, high = min(low, difference - margin), max(high, difference + margin)
        if metric == "accuracy" and has_exact_test:
            p = mcnemar(model.predictions, against.predictions)
        else:
            as_extreme = np.sum(np.abs(swapped[metric]) >= abs(difference) - _ROUNDING)
            p = (1 + as_extreme) / (1 + PERMUTATIONS)
        p = max(p, uncertainty.p_of_zero())  # the swaps ignore variation between hospitals and in training
        results.append(Difference(metric, difference, max(-1, low), min(1, high), float(p)))
    return results


def _difference_uncertainty(model: Bootstrap, against: Bootstrap, metric: str, *, is_seeded: bool) -> Uncertainty:
    replicates = [
        first[metric] - second[metric] for first, second in zip(model.replicates, against.replicates, strict=True)
    ]
    uncertainty = Uncertainty.of(model.units, replicates, model.by_repeat[metric] - against.by_repeat[metric])
    if is_seeded and len(model.repeats) == 1:
        return uncertainty.with_folds(model.by_fold[metric] - against.by_fold[metric], model.fold_sizes)
    return uncertainty


def mcnemar(first: Predictions, second: Predictions) -> float:
    """Returns the p-value of McNemar's exact test, on the patients that only one of two models gets right."""
    first_right, second_right = first.predicted == first.labels, second.predicted == second.labels
    discordant = int((first_right != second_right).sum())
    return binomtest(int((first_right & ~second_right).sum()), discordant).pvalue if discordant else 1.0


def holm(p_values: Sequence[float]) -> np.ndarray:
    """Applies Holm's correction to a family of p-values. NaNs stay NaN, and do not count towards the family."""
    corrected = np.array(p_values, float)
    order = np.argsort(corrected)[: np.isfinite(corrected).sum()]
    corrected[order] = np.minimum(1, np.maximum.accumulate(corrected[order] * np.arange(len(order), 0, -1)))
    return corrected


def _swap_scorer(first: Scored, second: Scored) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    """Returns a function that gives each metric's difference, from a mask of unswapped patients (swaps, patients)."""
    if isinstance(first, CellPredictions) and isinstance(second, CellPredictions):
        return cell_metrics.differences_if_swapped(first, second)
    assert isinstance(first, Predictions)
    assert isinstance(second, Predictions)
    # Every patient is listed twice, once per model, so that a swap is a choice of which copy counts.
    both = first.beside(second)
    auc_parts = auc_difference_by_patient(first, second)

    def differences_if_swapped(kept: np.ndarray) -> dict[str, np.ndarray]:
        counts = np.hstack([kept, ~kept], dtype=float)
        first_scores, second_scores = scores(both, counts, auc=False), scores(both, 1 - counts, auc=False)
        by_metric = {metric: first_scores[metric] - second_scores[metric] for metric in METRICS if metric != "auc"}
        return by_metric | {"auc": counts @ np.concatenate([auc_parts, -auc_parts])}

    return differences_if_swapped


def auc_difference_by_patient(first: Predictions, second: Predictions) -> np.ndarray:
    """Returns each patient's part of the difference in AUC. Swapping a patient's two ranks negates their part.

    Ranks are swapped, not probabilities, since two models' probabilities need not be on one scale.
    """
    by_class = []
    for label in range(first.classes):
        parts = np.zeros(len(first.labels))
        ranked_patients = 0
        for fold in np.unique(first.folds):
            rows = np.flatnonzero(first.folds == fold)
            is_positive = first.labels[rows] == label
            pairs = is_positive.sum() * (~is_positive).sum()
            if not pairs:
                continue
            ranked_patients += len(rows)
            ranks = rankdata([model.probabilities[rows, label] for model in (first, second)], axis=1)
            for side, sign in ((is_positive, 1), (~is_positive, -1)):
                opposite = np.sort(ranks[:, ~side], axis=None)
                # Twice the number of the opposite side's ranks that are lower, where a tie counts half.
                twice_below = opposite.searchsorted(ranks[:, side]) + opposite.searchsorted(ranks[:, side], "right")
                parts[rows[side]] = sign * len(rows) * (twice_below[0] - twice_below[1]) / (4 * pairs)
        if ranked_patients:
            by_class.append(parts / ranked_patients)
    return np.mean(by_class, axis=0) if by_class else np.zeros(len(first.labels))
