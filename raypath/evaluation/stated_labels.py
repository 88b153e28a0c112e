"""Whether terms that reports hold, such as the names of diagnoses, nearly tell the classes apart."""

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
        terms: A patient counts who holds any of them.
        correlation: The phi coefficient between that and being of the class, without its sign.
        share_in_class: The share of the class that holds one.
        share_elsewhere: The share of the other patients that does. It is the larger one if the class alone lacks them.
    """

    label: int
    terms: tuple[str, ...]
    correlation: float
    share_in_class: float
    share_elsewhere: float


@dataclass(frozen=True)
class Leaks:
    """What `find_leaks` found.

    Attributes:
        strongest: None if no term singles out a class beyond chance.
        telling: Every term that singles out a tenth of some class or more, the commonest first.
        has_power: Whether there are enough patients for any term to be beyond chance.
    """

    strongest: Leak | None
    telling: tuple[str, ...]
    has_power: bool

    @property
    def states_label(self) -> bool:
        return self.strongest is not None and self.strongest.correlation >= MAX_CORRELATION


def find_leaks(held: Sequence[Collection[str]], labels: np.ndarray, weak_terms: Collection[str] = ()) -> Leaks:
    """Finds the terms that single out a class, by Fisher's test with Bonferroni's correction.

    Args:
        held: The terms of each patient.
        labels: The class of each patient.
        weak_terms: Those that may be listed as telling, but never count as stating a class.
    """
    counts = Counter(term for terms in held for term in terms)
    terms = sorted((term for term in counts if counts[term] >= _MIN_PATIENTS), key=lambda term: (-counts[term], term))
    classes, sizes = np.unique(labels, return_counts=True)
    if len(classes) < 2:
        return Leaks(None, (), has_power=False)
    holds = np.array([[term in of_patient for of_patient in held] for term in terms], bool).reshape(-1, len(labels))
    is_weak = np.array([term in weak_terms for term in terms], bool)
    # A class is singled out by terms that only it holds, or that only it lacks. With two classes, those are the same.
    sides = (True,) if len(classes) == 2 else (True, False)
    max_p = _FAMILY_ERROR / (max(len(terms), 1) * len(classes) * len(sides))

    everywhere = holds.sum(1)
    shares = np.stack([holds[:, labels == label].mean(1) for label in classes], axis=1)

    leaks, is_telling = [], np.zeros(len(terms), bool)
    for label, side in itertools.product(classes, sides):
        group = (labels == label) == side
        within = holds[:, group].sum(1)
        is_certain = hypergeom.sf(within - 1, len(labels), everywhere, group.sum()) < max_p
        # A term that another class has too, as all renal carcinomas have "renal cell carcinoma", singles out none.
        highest_outside = shares[:, (classes == label) != side].max(1)
        singles_out = is_certain & (within / group.sum() >= _MIN_RATIO * highest_outside)
        if side:
            is_telling |= singles_out & (within >= _MIN_TELLING_SHARE * group.sum())
        rows = _best_union(holds, np.flatnonzero(singles_out & ~is_weak), group)
        has_any = holds[rows].sum(0) > 0
        if not rows or not (side or _is_common_in_each_class(has_any[group], labels[group])):
            continue
        in_class, elsewhere = float(has_any[labels == label].mean()), float(has_any[labels != label].mean())
        leaks.append(Leak(int(label), tuple(terms[row] for row in rows), _phi(has_any, group), in_class, elsewhere))
        if leaks[-1].correlation >= MAX_CORRELATION:
            is_telling[rows] = True
    strongest = max(leaks, key=lambda leak: leak.correlation, default=None)
    has_power = bool((hypergeom.pmf(sizes, len(labels), sizes, sizes) < max_p).any())
    return Leaks(strongest, tuple(terms[row] for row in np.flatnonzero(is_telling)), has_power)


def _best_union(holds: np.ndarray, candidates: np.ndarray, group: np.ndarray) -> list[int]:
    """Adds the term that most raises the correlation with `group`, for as long as one raises it clearly."""
    chosen: list[int] = []
    has_any, best = np.zeros(len(group), bool), 0.0
    while len(candidates) and len(chosen) < _MAX_TERMS_TOGETHER:
        scores = [_phi(has_any | holds[row], group) for row in candidates]
        if max(scores) < best + _MIN_GAIN:
            break
        chosen.append(int(candidates[np.argmax(scores)]))
        has_any, best = has_any | holds[chosen[-1]], max(scores)
    return chosen


def _phi(has_any: np.ndarray, group: np.ndarray) -> float:
    return 0.0 if has_any.all() else float(np.corrcoef(has_any, group)[0, 1])


def _is_common_in_each_class(has_any: np.ndarray, labels: np.ndarray) -> bool:
    return all(has_any[labels == label].mean() >= _MIN_COMMON_SHARE for label in np.unique(labels))
