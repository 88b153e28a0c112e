"""The interface of a task, which owns everything that depends on the kind of target.

Three kinds of array pass through it, each with a row for each patient:

- targets: what is true of the patient, such as the position of their class.
- outputs: what a network's last layer gives, such as logits.
- predictions: what a model predicts, such as class probabilities.

Checking a study imports this package, so torch is imported only inside the methods that need it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from raypath.evaluation.intervals import Bootstrap, Scored
from raypath.evaluation.metrics import Predictions

if TYPE_CHECKING:
    from torch import Tensor

Row = dict[str, Any]


class Task(ABC):
    """What a study predicts. It holds nothing that is fitted, so one task serves all folds and models.

    Attributes:
        metrics: The names of the scores that are reported, in their order.
        loss_needs_whole_batch: Whether a patient's loss depends on other patients' outputs, as with a risk set.
            A batch that is too large for one pass through the network then costs a second forward pass.
    """

    metrics: ClassVar[tuple[str, ...]]
    loss_needs_whole_batch: ClassVar[bool] = False

    @abstractmethod
    def parse_target(self, cell: str) -> int:
        """Returns a patient's target, from their cell in the cohort that the task was made from."""

    # Splitting

    @property
    @abstractmethod
    def stratum_names(self) -> tuple[str, ...]:
        """The names of the groups of patients that every fold should have its share of."""

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Returns each patient's position in `stratum_names`."""

    # Training

    @property
    @abstractmethod
    def output_width(self) -> int:
        """How many outputs a network has."""

    @abstractmethod
    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Returns each patient's term of a batch's loss (patients,).

        Unless `loss_needs_whole_batch`, it may be given a batch in several parts.
        """

    @abstractmethod
    def validation_scores(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """Returns the loss and metrics of validation patients, under names that start with `val_`."""

    @abstractmethod
    def selection_score(self, validation_scores: dict[str, float], metric: str) -> float:
        """Returns the number by which epochs and a sweep's trials are chosen. Higher is better."""

    # Predicting

    @property
    @abstractmethod
    def prediction_width(self) -> int:
        """How many numbers a patient's prediction has."""

    @abstractmethod
    def to_predictions(self, outputs: "Tensor") -> "Tensor":
        """Converts a network's outputs to predictions."""

    @abstractmethod
    def prior(self, targets: np.ndarray, *, balanced: bool) -> np.ndarray:
        """Returns the prediction for a patient without any input, from the training patients' targets.

        With `balanced`, all strata count equally.
        """

    # Calibration: a temperature scales predictions, and offsets then shift them. Both are fitted on held-out patients.

    @abstractmethod
    def fit_temperature(self, targets: np.ndarray, predictions: np.ndarray, *, balanced: bool) -> float:
        """Returns the temperature that calibrates the predictions' confidence.

        With `balanced`, all strata count equally.
        """

    @abstractmethod
    def fit_offsets(self, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Returns offsets (prediction_width,) that make predictions unbiased in a population with this prior."""

    @abstractmethod
    def neutral_offsets(self, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Returns the offsets that move the prior to where it ranks neither above nor below these predictions."""

    @abstractmethod
    def tempered(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        """Returns the predictions made less sure by a temperature above 1, and surer by one below."""

    @abstractmethod
    def shifted(self, predictions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Returns the predictions moved by offsets, which are one row for all patients or a row for each."""

    # Scoring and reporting

    @abstractmethod
    def test_predictions(
        self,
        targets: np.ndarray,
        predictions: np.ndarray,
        folds: np.ndarray,
        ids: np.ndarray | None = None,
        hospitals: np.ndarray | None = None,
    ) -> Predictions:
        """Returns test patients' targets and predictions in the form that is scored.

        `Predictions` describes the other arguments.
        """

    @abstractmethod
    def bootstrap(self, repeats: Sequence[Scored], seed: int) -> Bootstrap:
        """Returns all of `metrics` with their intervals, from one model's test predictions in each repeat."""

    @abstractmethod
    def target_columns(self, target: int) -> Row:
        """Returns a patient's target as cells of `predictions.csv`, which are empty if it is unknown."""

    @abstractmethod
    def prediction_columns(self, prediction: np.ndarray | None) -> Row:
        """Returns a patient's prediction as cells of `predictions.csv`, which are empty if there is none."""

    @property
    @abstractmethod
    def score_tables(self) -> Mapping[str, Callable[[Bootstrap], Iterable[Row]]]:
        """The task's extra tables of scores by name, each with the function that gives one model's rows."""

    @property
    @abstractmethod
    def curve_tables(self) -> Mapping[str, Callable[[Predictions], Iterable[Row]]]:
        """The tables behind the plots by name, each with the function that gives one model's rows in one repeat."""
