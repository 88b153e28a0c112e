"""`ensemble`: the average of other models' probabilities."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from raypath.models.base import Curves
from raypath.models.combining.base import LEAST_PROBABILITY, Combination, PredictMember
from raypath.study.model_settings import EnsembleSettings
from raypath.training.context import Context
from raypath.training.patients import Patient


class Ensemble(Combination[EnsembleSettings]):
    """Averages its members' probabilities, with the same weight for each."""

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        self.prior = np.mean([member.prior for member in self.members], axis=0)
        return []

    def _combine(self, patients: Sequence[Patient], ask: PredictMember) -> np.ndarray:
        votes = np.array([[member.reads(patient) for patient in patients] for member in self.members], float)
        weights = (votes / votes.sum(0))[..., None]
        # Members' predictions without evidence differ. Uncorrected, the answer would depend on which members abstain.
        ratios = np.array([self.prior / np.maximum(member.blind_answer, LEAST_PROBABILITY) for member in self.members])
        everybody = list(range(len(patients)))
        probabilities = np.array([ask(position, everybody) for position in range(len(self.members))]) * ratios[:, None]
        probabilities /= probabilities.sum(2, keepdims=True)
        if self.settings.rule == "mean":
            return (weights * probabilities).sum(0)
        return softmax((weights * np.log(np.maximum(probabilities, LEAST_PROBABILITY))).sum(0), axis=1)
