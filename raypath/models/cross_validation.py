"""Cross-validation within a fold's training patients, to choose settings and to get out-of-fold scores."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from raypath.evaluation.metrics import balancing_weights, log_loss
from raypath.tasks import Task
from raypath.training.context import Context
from raypath.training.patients import Patient, labels_of

_INNER_FOLDS = 3
_LOG_SCALES = (-3, 3)

Hyperparameters = dict[str, Any]
InnerFolds = list[tuple[np.ndarray, np.ndarray]]


class Choice(NamedTuple):
    """The best candidate.

    Attributes:
        candidate: A value for each setting.
        scale: What its scores are multiplied by, to become log probabilities.
        probabilities: Out of fold (patients, classes). NaN for a patient whom no inner fold held out, and None
            if there were no inner folds.
    """

    candidate: Hyperparameters
    scale: float
    probabilities: np.ndarray | None


def groups_of(patients: Sequence[Patient], *, by_site: bool) -> list[str]:
    """Returns each patient's group, which an inner split keeps whole: a hospital, or patients who share content."""
    if not by_site:
        return [patient.group for patient in patients]
    site_of_group = {patient.group: patient.site for patient in patients}
    return [site_of_group[patient.group] for patient in patients]


def inner_folds_of(patients: Sequence[Patient], task: Task, context: Context) -> InnerFolds:
    """Inner folds like the outer ones. Patients are split if there are too few hospitals to hold any out."""
    strata = task.strata(labels_of(patients))
    if context.by_site and (folds := inner_folds(strata, context.seed, groups_of(patients, by_site=True))):
        held_strata = {stratum for _, held in folds for stratum in strata[held]}
        if held_strata == set(strata):
            return folds
    return inner_folds(strata, context.seed, groups_of(patients, by_site=False))


def inner_folds(strata: np.ndarray, seed: int, groups: Sequence[str]) -> InnerFolds:
    """Returns each fold's kept and held-out rows, or no folds if there are too few rows.

    A stratum too small to divide is always kept.
    """
    usable = np.flatnonzero(np.bincount(strata)[strata] >= _INNER_FOLDS)
    names = np.array(groups)
    count = min(_INNER_FOLDS, len(set(names[usable])))
    if len(set(strata[usable])) < 2 or count < 2:
        return []
    are_shared = len(set(groups)) < len(groups)
    splitter_class = StratifiedGroupKFold if are_shared else StratifiedKFold
    splitter = splitter_class(count, shuffle=True, random_state=seed)
    folds = []
    for _, positions in splitter.split(usable, strata[usable], names[usable] if are_shared else None):
        held = usable[positions]
        kept = np.flatnonzero(~np.isin(names, names[held]))
        if len(held) and set(strata[kept]) == set(strata):
            folds.append((kept, held))
    return folds


def choose(
    choices: Mapping[str, Sequence[Any]],
    score: Callable[[Hyperparameters, np.ndarray, np.ndarray], np.ndarray],
    labels: np.ndarray,
    folds: InnerFolds,
    *,
    is_calibrated: bool,
) -> Choice:
    """Returns the combination of a classifier's settings that has the least out-of-fold loss.

    Classes count alike in that loss, as they do in training. Otherwise a candidate could win by leaning to the
    largest class, which is what overfitting to noise does.

    Args:
        choices: The values to try for each setting.
        score: Fits a candidate to the kept rows, and gives the held-out rows a score for each class.
        labels: Of all rows.
        folds: If there are none, each setting gets its middle value.
        is_calibrated: Whether those scores are log probabilities already.
    """
    if not folds:
        return Choice({name: values[len(values) // 2] for name, values in choices.items()}, 1.0, None)
    rows = np.concatenate([held for _, held in folds])
    weights = balancing_weights(labels[rows])

    def evaluate(candidate: Hyperparameters) -> tuple[float, Choice]:
        scores = np.vstack([score(candidate, kept, held) for kept, held in folds])

        def loss(log_scale: float) -> float:
            return log_loss(labels[rows], softmax(np.exp(log_scale) * scores, axis=1), weights)

        log_scale = 0 if is_calibrated else minimize_scalar(loss, bounds=_LOG_SCALES).x
        probabilities = np.full((len(labels), scores.shape[1]), np.nan)
        probabilities[rows] = softmax(np.exp(log_scale) * scores, axis=1)
        return loss(log_scale), Choice(candidate, float(np.exp(log_scale)), probabilities)

    candidates = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    _, best = min(map(evaluate, candidates), key=lambda loss_and_choice: loss_and_choice[0])
    return best
