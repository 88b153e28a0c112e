"""`logistic`: logistic regression on each bag's mean."""

from collections.abc import Sequence

import numpy as np

from raypath.learning.context import Context
from raypath.learning.patients import Feed, Patient
from raypath.models.base import Curves, Model, labels_of
from raypath.models.linear import Linear
from raypath.models.scaling import Scalers
from raypath.storage.files import Arrays
from raypath.study.model_settings import LogisticSettings


class Logistic(Model[LogisticSettings]):
    """Each input is scaled to unit total variance, so that a wide one does not outvote a narrow one."""

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        patients = [*train, *val] if context.train_on_val else train
        self._scalers = Scalers.fit(self.inputs, patients)
        means = self._means(patients)
        self._centre = np.concatenate([np.nanmean(block, axis=0) for block in means])
        self._spread = np.concatenate(
            [np.full(block.shape[1], np.sqrt(np.nanvar(block, axis=0).sum()) or 1) for block in means]
        )
        rows = self._rows(means)
        self._linear = Linear.fit(rows, labels_of(patients), len(self.classes), self.settings.c, context.seed)
        return []

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        return self._linear(self._rows(self._means(patients)))

    def _means(self, patients: Sequence[Patient]) -> list[np.ndarray]:
        means = {name: np.full((len(patients), scaler.width), np.nan) for name, scaler in self._scalers.items()}
        for row, bags in enumerate(Feed(self._scalers.read)(patients)):
            for name, bag in bags.items():
                means[name][row] = bag.shares @ bag.features
        return list(means.values())

    def _rows(self, means: list[np.ndarray]) -> np.ndarray:
        """A missing input counts as the training mean."""
        return np.nan_to_num((np.hstack(means) - self._centre) / self._spread)

    def _state(self) -> Arrays:
        return {"centre": self._centre, "spread": self._spread, **self._scalers.state(), **self._linear.state()}

    def _restore(self, state: Arrays) -> None:
        self._centre, self._spread = state["centre"], state["spread"]
        self._scalers, self._linear = Scalers.restore(self.inputs, state), Linear.restore(state)
