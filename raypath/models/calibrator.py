"""Turns a model's raw predictions into calibrated ones, using its predictions for held-out patients."""

from dataclasses import dataclass, field

import numpy as np

from raypath.storage.files import Arrays
from raypath.tasks import Task

# How the usual offsets and those without any input are stored, beside the patterns of `presence.patterns_of`.
_USUAL, _NO_INPUT = -1, 0


@dataclass
class Calibrator:
    """A fitted temperature, and offsets for each pattern of inputs. An unfitted calibrator changes nothing.

    Attributes:
        task: Provides the functions that fit and apply them.
        usual_offsets: For a patient whose pattern of inputs has no entry in `offsets_by_pattern`.
        blind_offsets: What moves the model's prior to its answer for a patient who has none of its inputs. There
            are none unless lacking the inputs reveals the label.
    """

    task: Task
    temperature: float = 1.0
    usual_offsets: np.ndarray | None = None
    offsets_by_pattern: dict[int, np.ndarray] = field(default_factory=dict)
    blind_offsets: np.ndarray | None = None

    @classmethod
    def out_of_fold(
        cls, task: Task, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray, patterns: np.ndarray | None
    ) -> "Calibrator":
        """Fits a temperature and offsets to out-of-fold predictions.

        Offsets are needed because a model with many features leans to the largest class on patients it has not seen.
        How far it leans depends on which inputs it is given. With `patterns`, each pattern whose patients cover every
        stratum gets separate offsets.
        """
        unbiased = task.shifted(predictions, task.fit_offsets(targets, predictions, prior))
        temperature = task.fit_temperature(targets, unbiased, balanced=True)
        predictions = task.tempered(predictions, temperature)
        calibrator = cls(task, temperature, task.fit_offsets(targets, predictions, prior))
        if patterns is not None:
            strata = task.strata(targets)
            for pattern in np.unique(patterns).tolist():
                rows = patterns == pattern
                if set(strata[rows]) == set(strata):
                    calibrator.offsets_by_pattern[pattern] = task.fit_offsets(targets[rows], predictions[rows], prior)
        return calibrator

    def __call__(self, predictions: np.ndarray, patterns: np.ndarray) -> np.ndarray:
        """Calibrates the predictions of patients who have these patterns of inputs."""
        usual = np.zeros(self.task.prediction_width) if self.usual_offsets is None else self.usual_offsets
        offsets = np.array([self.offsets_by_pattern.get(pattern, usual) for pattern in patterns.tolist()])
        return self.task.shifted(self.task.tempered(predictions, self.temperature), offsets)

    def centre_blind_answer(self, targets: np.ndarray, calibrated: np.ndarray, prior: np.ndarray) -> None:
        """Makes a patient without inputs rank neither above nor below these held-out patients."""
        self.blind_offsets = self.task.neutral_offsets(targets, calibrated, prior)

    def blind_answer(self, prior: np.ndarray) -> np.ndarray:
        """The prediction for a patient who has none of the model's inputs."""
        return prior if self.blind_offsets is None else self.task.shifted(prior[None], self.blind_offsets)[0]

    def state(self) -> Arrays:
        named = {_USUAL: self.usual_offsets, _NO_INPUT: self.blind_offsets, **self.offsets_by_pattern}
        offsets = {pattern: values for pattern, values in named.items() if values is not None}
        return {
            "temperature": np.array(self.temperature),
            "offset_patterns": np.array(list(offsets), np.int64),
            "offsets": np.array(list(offsets.values())).reshape(-1, self.task.prediction_width),
        }

    @classmethod
    def restore(cls, task: Task, state: Arrays) -> "Calibrator":
        offsets = dict(zip(state["offset_patterns"].tolist(), state["offsets"], strict=True))
        usual, blind = offsets.pop(_USUAL, None), offsets.pop(_NO_INPUT, None)
        return cls(task, float(state["temperature"]), usual, offsets, blind)
