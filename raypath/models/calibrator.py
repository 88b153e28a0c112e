"""Turns a model's raw probabilities into calibrated ones, from what it said of patients that it was not trained on."""

from dataclasses import dataclass, field

import numpy as np

from raypath.evaluation.calibration import fit_offsets, fit_temperature, middle_answer, shifted, tempered
from raypath.evaluation.metrics import balancing_weights
from raypath.storage.files import Arrays

# How the usual offsets and those without any input are stored, beside the patterns of `presence.patterns_of`.
_USUAL, _NO_INPUT = -1, 0
_LEAST_PRIOR = 1e-8


@dataclass
class Calibrator:
    """A temperature, and offsets that are then added to the log probabilities. A new one changes nothing.

    Attributes:
        usual_offsets: For a patient whose pattern of inputs has no entry in `offsets_by_pattern`.
        blind_offsets: What moves the model's prior to its answer for a patient who has none of its inputs. There
            are none unless lacking the inputs tells the label.
    """

    temperature: float = 1.0
    usual_offsets: np.ndarray | None = None
    offsets_by_pattern: dict[int, np.ndarray] = field(default_factory=dict)
    blind_offsets: np.ndarray | None = None

    @classmethod
    def out_of_fold(
        cls, labels: np.ndarray, probabilities: np.ndarray, prior: np.ndarray, patterns: np.ndarray | None
    ) -> "Calibrator":
        """Fits offsets too, since a model with many features leans to the largest class on patients it has not seen.

        How far it leans depends on which inputs it is given. With `patterns`, each that has every class gets its own.
        """
        unbiased = shifted(probabilities, fit_offsets(labels, probabilities, prior))
        temperature = fit_temperature(labels, unbiased, balancing_weights(labels))
        probabilities = tempered(probabilities, temperature)
        calibrator = cls(temperature, fit_offsets(labels, probabilities, prior))
        for pattern in [] if patterns is None else np.unique(patterns).tolist():
            rows = patterns == pattern
            if set(labels[rows]) == set(labels):
                calibrator.offsets_by_pattern[pattern] = fit_offsets(labels[rows], probabilities[rows], prior)
        return calibrator

    def __call__(self, probabilities: np.ndarray, patterns: np.ndarray) -> np.ndarray:
        """Calibrates the probabilities of patients who have these patterns of inputs."""
        usual = np.zeros(probabilities.shape[1]) if self.usual_offsets is None else self.usual_offsets
        offsets = np.array([self.offsets_by_pattern.get(pattern, usual) for pattern in patterns.tolist()])
        return shifted(tempered(probabilities, self.temperature), offsets)

    def centre_blind_answer(self, labels: np.ndarray, calibrated: np.ndarray, prior: np.ndarray) -> None:
        """Makes a patient without inputs rank neither above nor below these held-out patients."""
        self.blind_offsets = np.log(middle_answer(labels, calibrated) / np.maximum(prior, _LEAST_PRIOR))

    def blind_answer(self, prior: np.ndarray) -> np.ndarray:
        """The probabilities for a patient who has none of the model's inputs."""
        return prior if self.blind_offsets is None else shifted(prior[None], self.blind_offsets)[0]

    def state(self, classes: int) -> Arrays:
        named = {_USUAL: self.usual_offsets, _NO_INPUT: self.blind_offsets, **self.offsets_by_pattern}
        offsets = {pattern: values for pattern, values in named.items() if values is not None}
        return {
            "temperature": np.array(self.temperature),
            "offset_patterns": np.array(list(offsets), np.int64),
            "offsets": np.array(list(offsets.values())).reshape(-1, classes),
        }

    @classmethod
    def restore(cls, state: Arrays) -> "Calibrator":
        offsets = dict(zip(state["offset_patterns"].tolist(), state["offsets"], strict=True))
        usual, blind = offsets.pop(_USUAL, None), offsets.pop(_NO_INPUT, None)
        return cls(float(state["temperature"]), usual, offsets, blind)
