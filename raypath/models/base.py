"""The one interface of every model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from raypath.encoders.spec import Encoder
from raypath.errors import FitError
from raypath.evaluation.temperature import fit_temperature, tempered
from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.storage.files import Arrays
from raypath.study.input_settings import InputSettings
from raypath.study.model_choice import ModelChoice

Settings = TypeVar("Settings", bound=ModelChoice)
Curves = list[dict[str, float]]


@dataclass(frozen=True)
class Task:
    """What a model is asked: which classes, from which inputs and encoders, starting from which backbones."""

    classes: tuple[str, ...]
    inputs: dict[str, InputSettings]
    encoders: dict[str, Encoder] = field(default_factory=dict)
    backbones: dict[str, Encoder] = field(default_factory=dict)


class Tested(NamedTuple):
    """Probabilities (patients, classes). A model of cells adds theirs, each patient's `counts` and its `threshold`."""

    probabilities: np.ndarray
    cells: Arrays


class Model(ABC, Generic[Settings]):
    """A classifier of patients that owns everything it fits.

    Subclasses see only patients who have at least one of their inputs. Anybody else is given the class shares of the
    training patients, so that all models score the same patients.
    """

    def __init__(self, settings: Settings, task: Task) -> None:
        self.settings = settings
        self.classes = task.classes
        self.inputs = {name: task.inputs[name] for name in settings.inputs}
        self._prior = np.full(len(self.classes), np.nan)
        self.temperature = 1.0
        # A model that goes on to train on validation patients leaves here what it said of them before that.
        self._held_out: np.ndarray | None = None

    def fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        """Learns from `train`, choosing by `val` where there is a choice, and returns each epoch's scores."""
        self._prior = np.bincount(labels_of(train), minlength=len(self.classes)) / len(train)
        for name in self.inputs:
            if not any(name in patient.bags for patient in train):
                raise FitError(f"No training patient has a usable '{name}'. See ledger.csv for the reasons.")
        train, val = ([patient for patient in group if self.reads(patient)] for group in (train, val))
        return self._fit(train, val, context)

    def predict(self, patients: Sequence[Patient]) -> np.ndarray:
        """Calibrated class probabilities (patients, classes)."""
        return self.calibrated(patients, self.test(patients, Context()).probabilities)

    def test(self, patients: Sequence[Patient], context: Context) -> Tested:
        """Predicts without calibration. Every member of the team calls it, so that they can share the work."""
        return Tested(self._or_prior(patients, self._predict), {})

    def held_out(self, val: Sequence[Patient], context: Context) -> np.ndarray:
        """After `fit`, its validation patients' probabilities from weights that were not trained on them."""
        if (before := self._held_out) is None:
            return self.test(val, context).probabilities
        return self._or_prior(val, lambda readable: before)

    def calibrate(self, val: Sequence[Patient], held_out: np.ndarray) -> None:
        """Sets the temperature."""
        rows = [row for row, patient in enumerate(val) if patient.has_any(self.inputs)]
        self.temperature = fit_temperature(labels_of(val)[rows], held_out[rows])

    def calibrated(self, patients: Sequence[Patient], probabilities: np.ndarray) -> np.ndarray:
        """What `test` gave, at the model's temperature. The training class shares stay as they are."""
        readable = np.array([self.reads(patient) for patient in patients], bool)
        return np.where(readable[:, None], tempered(probabilities, self.temperature), probabilities)

    def reads(self, patient: Patient) -> bool:
        """Whether the patient has anything that this model looks at."""
        return patient.has_any(self.inputs)

    def attention(self, patient: Patient) -> dict[str, np.ndarray]:
        """For each input that the patient has, every instance's share in the prediction."""
        return {name: patient.read(name).shares for name in self.inputs if name in patient.bags}

    def state(self) -> Arrays:
        """All that was fitted."""
        return {"prior": self._prior, "temperature": np.array(self.temperature), **self._state()}

    def restore(self, state: Arrays) -> None:
        """Takes back what `state` gave."""
        self._prior, self.temperature = state["prior"], float(state["temperature"])
        self._restore(state)

    def take_over(self, fitted: Arrays) -> None:
        """Becomes a model that was fitted on the same fold, given as in `Context.fitted_members`."""
        self.restore(fitted)
        self._held_out = fitted["held_out"]

    def _or_prior(self, patients: Sequence[Patient], score: Callable[[Sequence[Patient]], np.ndarray]) -> np.ndarray:
        probabilities = np.tile(self._prior, (len(patients), 1))
        if rows := [row for row, patient in enumerate(patients) if self.reads(patient)]:
            probabilities[rows] = score([patients[row] for row in rows])
        return probabilities

    @abstractmethod
    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves: ...

    @abstractmethod
    def _predict(self, patients: Sequence[Patient]) -> np.ndarray: ...

    @abstractmethod
    def _state(self) -> Arrays: ...

    @abstractmethod
    def _restore(self, state: Arrays) -> None: ...


def labels_of(patients: Sequence[Patient]) -> np.ndarray:
    """The patients' labels."""
    return np.array([patient.label for patient in patients], np.int64)
