"""The phrases that still give away the label after masking."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.stats import hypergeom
from sklearn.feature_extraction.text import CountVectorizer

_MIN_PATIENTS = 5
_PHRASES_PER_CLASS = 20
_FAMILY_ERROR = 0.05


class Phrase(NamedTuple):
    """A word or pair of words, and the share of reports that hold it in one class and in the others."""

    label: int
    text: str
    share_in_class: float
    share_elsewhere: float


def telling_phrases(texts: Iterable[str], labels: np.ndarray) -> list[Phrase]:
    """Each class's most telling phrases, among those that Fisher's test finds after Bonferroni's correction."""
    words = CountVectorizer(ngram_range=(1, 2), min_df=_MIN_PATIENTS, binary=True, dtype=np.int32)
    try:
        holds = words.fit_transform(texts)
    except ValueError:  # no phrase is that common
        return []
    phrases, everywhere, found = words.get_feature_names_out(), np.asarray(holds.sum(0))[0], []
    classes = np.unique(labels)
    for label in classes if len(classes) > 1 else ():
        size = int(np.sum(labels == label))
        within = np.asarray(holds[labels == label].sum(0))[0]
        share, elsewhere = within / size, (everywhere - within) / (len(labels) - size)
        leading = np.argsort(elsewhere - share, kind="stable")[: 10 * _PHRASES_PER_CLASS]
        p = hypergeom.sf(within[leading] - 1, len(labels), everywhere[leading], size)
        certain = leading[p < _FAMILY_ERROR / (len(phrases) * len(classes))][:_PHRASES_PER_CLASS]
        found += [Phrase(int(label), str(phrases[n]), float(share[n]), float(elsewhere[n])) for n in certain]
    return found
