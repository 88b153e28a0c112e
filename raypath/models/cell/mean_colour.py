"""`mean_colour`: a control. A network that cannot beat it has learned the staining batch, not the cells."""

from collections.abc import Sequence

import numpy as np

from raypath.models.base import Curves, labels_of
from raypath.models.cell.base import CellModel
from raypath.models.classical.linear import Linear
from raypath.storage.files import Arrays
from raypath.study.cell_settings import MeanColourSettings
from raypath.training.context import Context
from raypath.training.patients import Patient


class MeanColour(CellModel[MeanColourSettings]):
    """Logistic regression on the mean colours that a bag of cells has as its features."""

    def _fit_cells(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        colours, labels = self._colours(train), labels_of(train).repeat(self._counts(train))
        self._centre, self._spread = colours.mean(0), np.where(colours.std(0) > 0, colours.std(0), 1)
        self._linear = Linear.fit((colours - self._centre) / self._spread, labels, len(self.classes), 1)
        return []

    def _score_cells(self, patients: Sequence[Patient], context: Context) -> np.ndarray:
        return self._linear((self._colours(patients) - self._centre) / self._spread).astype(np.float32)

    def _colours(self, patients: Sequence[Patient]) -> np.ndarray:
        return np.vstack([patient.read(self._input).features for patient in patients], dtype=float)

    def _state(self) -> Arrays:
        return {"centre": self._centre, "spread": self._spread, **self._linear.state()}

    def _restore(self, state: Arrays) -> None:
        self._centre, self._spread, self._linear = state["centre"], state["spread"], Linear.restore(state)
