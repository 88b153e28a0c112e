"""`tfidf`: logistic regression on the words and word pairs of masked reports."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.preprocessing import normalize

from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.models.base import Curves, Model, labels_of
from raypath.models.linear import Linear, choose_c
from raypath.storage.files import Arrays
from raypath.study.model_settings import TfidfSettings

_HASH_BUCKETS = 2**24
_MIN_PATIENTS_PER_TERM = 2


class Tfidf(Model[TfidfSettings]):
    """The vocabulary is held as hashes, so a saved model contains no word of any report."""

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        patients = [*train, *val] if context.train_on_val else train
        counts = self._counts(patients)
        terms, users = np.unique(counts.indices, return_counts=True)
        common = users >= _MIN_PATIENTS_PER_TERM
        self._terms, self._idf = terms[common], np.log((1 + len(patients)) / (1 + users[common])) + 1
        rows = self._rows(counts)
        groups = [patient.group for patient in patients]
        labels, classes, kept = labels_of(patients), len(self.classes), len(train)
        c = self.settings.c or choose_c(rows, labels, classes, context.seed, groups)
        if kept < len(patients):
            self._held_out = Linear.fit(rows[:kept], labels[:kept], classes, c)(rows[kept:])
        self._linear = Linear.fit(rows, labels, classes, c)
        return []

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        return self._linear(self._rows(self._counts(patients)))

    def _counts(self, patients: Sequence[Patient]) -> sparse.csr_matrix:
        texts = (
            "\n".join(patient.read_text(name) for name in self.inputs if name in patient.bags) for patient in patients
        )
        hasher = HashingVectorizer(n_features=_HASH_BUCKETS, ngram_range=(1, 2), alternate_sign=False, norm=None)
        return hasher.transform(texts)

    def _rows(self, counts: sparse.csr_matrix) -> sparse.csr_matrix:
        rows = counts[:, self._terms]
        rows.data = (1 + np.log(rows.data)) * self._idf[rows.indices]
        return normalize(rows) if len(self._terms) else rows

    def _state(self) -> Arrays:
        return {"terms": self._terms, "idf": self._idf, **self._linear.state()}

    def _restore(self, state: Arrays) -> None:
        self._terms, self._idf, self._linear = state["terms"], state["idf"], Linear.restore(state)
