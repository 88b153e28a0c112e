"""`ensemble`: decision-level fusion of any models."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.models.base import Curves, Model, Task, Tested
from raypath.models.registry import create_model
from raypath.storage import files
from raypath.storage.files import Arrays
from raypath.study.model_settings import EnsembleSettings

# No single member's certainty may veto all the others.
_LEAST_PROBABILITY = 1e-6


class Ensemble(Model[EnsembleSettings]):
    """Averages its members' probabilities. A member abstains on a patient who has none of its inputs."""

    def __init__(self, settings: EnsembleSettings, task: Task) -> None:
        super().__init__(settings, task)
        self.members = [create_model(member, task) for member in settings.members]

    def attention(self, patient: Patient) -> dict[str, np.ndarray]:
        each = [member.attention(patient) for member in self.members]
        names = dict.fromkeys(name for own in each for name in own)
        return {name: np.mean([own[name] for own in each if name in own], axis=0) for name in names}

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        for position, member in enumerate(self.members):
            if position in context.fitted_members:
                member.take_over(context.fitted_members[position])
            else:
                checkpoints = context.checkpoints and f"{context.checkpoints}/{position}"
                member.fit(train, val, replace(context, checkpoints=checkpoints, fitted_members={}))
        if val:
            self._held_out = self._averaged(val, [member.held_out(val, context) for member in self.members])
        return []

    def test(self, patients: Sequence[Patient], context: Context) -> Tested:
        """Members score with the context's device. Their average is calibrated, and they are not."""

        def score(readable: Sequence[Patient]) -> np.ndarray:
            return self._averaged(readable, [own.test(readable, context).probabilities for own in self.members])

        return Tested(self._or_prior(patients, score), {})

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        return self.test(patients, Context()).probabilities

    def _averaged(self, patients: Sequence[Patient], by_member: Sequence[np.ndarray]) -> np.ndarray:
        votes = np.array([[member.reads(patient) for patient in patients] for member in self.members], float)
        weights, probabilities = (votes / votes.sum(0))[..., None], np.array(by_member)
        if self.settings.rule == "mean":
            return (weights * probabilities).sum(0)
        return softmax((weights * np.log(np.maximum(probabilities, _LEAST_PROBABILITY))).sum(0), axis=1)

    def _state(self) -> Arrays:
        state: Arrays = {}
        for position, member in enumerate(self.members):
            state |= files.prefixed(str(position), member.state())
        return state

    def _restore(self, state: Arrays) -> None:
        for position, member in enumerate(self.members):
            member.restore(files.unprefixed(str(position), state))
