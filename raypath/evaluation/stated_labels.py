"""Tests whether terms in the reports, such as the names of diagnoses, nearly tell the classes apart."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import hypergeom

# The phi coefficient between holding a term and being of a class, from which the term counts as stating the label.
MAX_CORRELATION = 0.65
_MIN_RATIO = 2
_FAMILY_ERROR = 0.01
_MIN_PATIENTS = 4
_MIN_TELLING_SHARE = 0.1
_MIN_COMMON_SHARE = 0.6
_MIN_GAIN = 0.01
_MAX_TERMS_TOGETHER = 8


@dataclass(frozen=True)
class Leak:
    """The terms that come closest to stating a class.

    Attributes:
        label: That class.
        terms: The terms, of which a patient needs to have any one.
        correlation: The phi coefficient between having one and being of the class, without its sign.
        share_in_class: The share of the class that has one.
        share_elsewhere: The same for the other patients. It is the larger share if only this class lacks the terms.
    """

    label: int
    terms: tuple[str, ...]
    correlation: float
    share_in_class: float
    share_elsewhere: float


@dataclass(frozen=True)
class Leaks:
    """The result of `find_leaks`.

    Attributes:
        strongest: The leak with the highest correlation, or None if no term singles out a class beyond chance.
        telling: Every term that singles out a tenth of some class or more, the commonest first.
        has_power: Whether there are enough patients for any term to be beyond chance.
    """

    strongest: Leak | None
    telling: tuple[str, ...]
    has_power: bool

    @property
    def states_label(self) -> bool:
        return self.strongest is not None and self.strongest.correlation >= MAX_CORRELATION


def find_leaks(patient_terms: Sequence[Collection[str]], labels: np.ndarray, weak_terms: Collection[str] = ()) -> Leaks:
    """Finds the terms that single out a class, by Fisher's test with Bonferroni's correction.

    Args:
        patient_terms: The terms of each patient.
        labels: The class of each patient.
        weak_terms: Terms that may be listed as telling, but never count as stating a class.
    """
    counts = Counter(term for terms in patient_terms for term in terms)
    terms = [term for term in counts if counts[term] >= _MIN_PATIENTS]
    terms.sort(key=lambda term: (-counts[term], term))
    classes, sizes = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        return Leaks(None, (), has_power=False)
    holds = np.zeros((len(terms), len(labels)), bool)
    for row, term in enumerate(terms):
        holds[row] = [term in of_patient for of_patient in patient_terms]
    is_weak = np.array([term in weak_terms for term in terms], bool)
    # A class is singled out by terms that only it holds, or that only it lacks. With two classes, those are the same.
    inside_or_outside = (True,) if len(classes) == 2 else (True, False)
    max_p = _FAMILY_ERROR / (max(len(terms), 1) * len(classes) * len(inside_or_outside))

    total_counts = holds.sum(1)
    shares = np.stack([holds[:, labels == label].mean(1) for label in classes], axis=1)

    leaks = []
    is_telling = np.zeros(len(terms), bool)
    for label, is_inside in itertools.product(classes, inside_or_outside):
        # The patients who should have the terms: the class, or everyone else.
        group = (labels == label) == is_inside
        group_counts = holds[:, group].sum(1)
        is_significant = hypergeom.sf(group_counts - 1, len(labels), total_counts, group.sum()) < max_p
        # A term that another class has too, as all renal carcinomas have "renal cell carcinoma", singles out none.
        highest_outside = shares[:, (classes == label) != is_inside].max(1)
        singles_out = is_significant & (group_counts / group.sum() >= _MIN_RATIO * highest_outside)
        if is_inside:
            is_telling |= singles_out & (group_counts >= _MIN_TELLING_SHARE * group.sum())
        rows = _best_union(holds, np.flatnonzero(singles_out & ~is_weak), group)
        has_any = holds[rows].sum(0) > 0
        if not rows:
            continue
        if not is_inside and not _is_common_in_each_class(has_any[group], labels[group]):
            continue
        in_class = float(has_any[labels == label].mean())
        elsewhere = float(has_any[labels != label].mean())
        leaks.append(Leak(int(label), tuple(terms[row] for row in rows), _phi(has_any, group), in_class, elsewhere))
        if leaks[-1].correlation >= MAX_CORRELATION:
            is_telling[rows] = True
    strongest = max(leaks, key=lambda leak: leak.correlation, default=None)
    has_power = bool((hypergeom.pmf(sizes, len(labels), sizes, sizes) < max_p).any())
    return Leaks(strongest, tuple(terms[row] for row in np.flatnonzero(is_telling)), has_power)


def _best_union(holds: np.ndarray, candidates: np.ndarray, group: np.ndarray) -> list[int]:
    """Greedily chooses the rows of `holds` whose union correlates best with `group`.

    It adds the term that most raises the correlation, for as long as one raises it clearly.
    """
    chosen: list[int] = []
    has_any = np.zeros(len(group), bool)
    best = 0.0
    while len(candidates) and len(chosen) < _MAX_TERMS_TOGETHER:
        scores = [_phi(has_any | holds[row], group) for row in candidates]
        if max(scores) < best + _MIN_GAIN:
            break
        chosen.append(int(candidates[np.argmax(scores)]))
        has_any = has_any | holds[chosen[-1]]
        best = max(scores)
    return chosen


def _phi(has_any: np.ndarray, group: np.ndarray) -> float:
    """Returns the correlation between two masks of patients, or 0 if every patient has a term."""
    return 0.0 if has_any.all() else float(np.corrcoef(has_any, group)[0, 1])


def _is_common_in_each_class(has_any: np.ndarray, labels: np.ndarray) -> bool:
    return all(has_any[labels == label].mean() >= _MIN_COMMON_SHARE for label in np.unique(labels))
