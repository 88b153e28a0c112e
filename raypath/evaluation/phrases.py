"""Finds the phrases that still give away the label after masking."""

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
    """Returns each class's most typical phrases that are significant by Fisher's test with Bonferroni's correction."""
    vectorizer = CountVectorizer(ngram_range=(1, 2), min_df=_MIN_PATIENTS, binary=True, dtype=np.int32)
    try:
        has_phrase = vectorizer.fit_transform(texts)
    except ValueError:  # no phrase is that common
        return []
    classes = np.unique(labels)
    if len(classes) < 2:
        return []
    phrases = vectorizer.get_feature_names_out()
    total_counts = np.asarray(has_phrase.sum(0))[0]
    max_p = _FAMILY_ERROR / (len(phrases) * len(classes))
    telling = []
    for label in classes:
        size = int(np.sum(labels == label))
        class_counts = np.asarray(has_phrase[labels == label].sum(0))[0]
        share_in_class = class_counts / size
        share_elsewhere = (total_counts - class_counts) / (len(labels) - size)
        leading = np.argsort(share_elsewhere - share_in_class, kind="stable")[: 10 * _PHRASES_PER_CLASS]
        p = hypergeom.sf(class_counts[leading] - 1, len(labels), total_counts[leading], size)
        for column in leading[p < max_p][:_PHRASES_PER_CLASS]:
            telling.append(
                Phrase(int(label), str(phrases[column]), float(share_in_class[column]), float(share_elsewhere[column]))
            )
    return telling
