"""Models that look at no input. A real model that cannot beat them has learned nothing from its inputs."""

from collections.abc import Sequence

import numpy as np

from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.models.base import Curves, Model, labels_of
from raypath.storage.files import Arrays, hashed
from raypath.study.model_settings import ControlSettings


class Control(Model[ControlSettings]):
    """`site_only` gives the class shares of the patient's hospital, and `majority` those of all training patients."""

    def reads(self, patient: Patient) -> bool:
        return self.settings.model == "site_only"

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        patients = [*train, *val] if context.train_on_val else train
        self._sites, rows = np.unique(
            np.array([hashed(patient.site) for patient in patients], np.int64), return_inverse=True
        )
        self._counts = np.zeros((len(self._sites), len(self.classes)))
        np.add.at(self._counts, (rows, labels_of(patients)), 1)
        return []

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        # The overall shares count as one more patient, and are all that an unknown hospital gets.
        counts = np.array([self._counts[self._sites == hashed(p.site)].sum(0) for p in patients]) + self._prior
        return counts / counts.sum(1, keepdims=True)

    def _state(self) -> Arrays:
        return {"sites": self._sites, "counts": self._counts}

    def _restore(self, state: Arrays) -> None:
        self._sites, self._counts = state["sites"], state["counts"]
