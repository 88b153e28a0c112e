"""The interface of a task, which owns everything that depends on the kind of target.

Three kinds of array pass through it, each with a row for each patient:

- targets: what is true of the patient, such as the position of their class.
- outputs: what a network's last layer gives, such as logits.
- predictions: what a model answers, such as class probabilities.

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
    """What a study predicts. It holds nothing that is fitted, so one serves all folds and models.

    Attributes:
        metrics: The names of the scores that are reported, in their order.
        loss_needs_whole_batch: Whether a patient's loss depends on other patients' outputs, as with a risk set.
            A batch that is too large for one pass through the network then costs a second forward pass.
    """

    metrics: ClassVar[tuple[str, ...]]
    loss_needs_whole_batch: ClassVar[bool] = False

    @abstractmethod
    def parse_target(self, cell: str) -> int:
        """A patient's target, from their cell in the cohort that the task was made from."""

    # Splitting

    @property
    @abstractmethod
    def stratum_names(self) -> tuple[str, ...]:
        """The names of the groups of patients that every fold should have its share of."""

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each patient's position in `stratum_names`."""

    # Training

    @property
    @abstractmethod
    def output_width(self) -> int:
        """How many outputs a network has."""

    @abstractmethod
    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        """Each patient's term of a batch's loss (patients,).

        Unless `loss_needs_whole_batch`, it may be given a batch in several parts.
        """

    @abstractmethod
    def validation_scores(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        """The loss and metrics of validation patients, under names that start with `val_`."""

    @abstractmethod
    def selection_score(self, validation_scores: dict[str, float], metric: str) -> float:
        """The number by which epochs and a sweep's trials are chosen. Higher is better."""

    # Predicting

    @property
    @abstractmethod
    def prediction_width(self) -> int:
        """How many numbers a patient's prediction has."""

    @abstractmethod
    def to_predictions(self, outputs: "Tensor") -> "Tensor":
        """A network's outputs as predictions."""

    @abstractmethod
    def prior(self, targets: np.ndarray, *, balanced: bool) -> np.ndarray:
        """The prediction without evidence, from the training patients. With `balanced`, all strata count alike."""

    # Calibration: a temperature scales predictions, and offsets then shift them. Both are fitted on held-out patients.

    @abstractmethod
    def fit_temperature(self, targets: np.ndarray, predictions: np.ndarray, *, balanced: bool) -> float:
        """The temperature that makes predictions as sure as they are right. With `balanced`, all strata count alike."""

    @abstractmethod
    def fit_offsets(self, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """The offsets that make predictions unbiased in a population that has this prior (prediction_width,)."""

    @abstractmethod
    def neutral_offsets(self, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """The offsets that move the prior to where it ranks neither above nor below these predictions."""

    @abstractmethod
    def tempered(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        """Predictions made less sure by a temperature above 1, and surer by one below."""

    @abstractmethod
    def shifted(self, predictions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        """Predictions moved by offsets, which are one row for all patients or a row for each."""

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
        """Test patients' targets and predictions, in the form that is scored. `Predictions` describes the rest."""

    @abstractmethod
    def bootstrap(self, repeats: Sequence[Scored], seed: int) -> Bootstrap:
        """All of `metrics` with their intervals, from one model's test predictions in each repeat."""

    @abstractmethod
    def target_columns(self, target: int) -> Row:
        """A patient's target as cells of `predictions.csv`, which are empty if it is unknown."""

    @abstractmethod
    def prediction_columns(self, prediction: np.ndarray | None) -> Row:
        """A patient's prediction as cells of `predictions.csv`, which are empty if there is none."""

    @property
    @abstractmethod
    def score_tables(self) -> Mapping[str, Callable[[Bootstrap], Iterable[Row]]]:
        """The task's own tables of scores by name, each with the function that gives one model's rows."""

    @property
    @abstractmethod
    def curve_tables(self) -> Mapping[str, Callable[[Predictions], Iterable[Row]]]:
        """The tables behind its plots by name, each with the function that gives one model's rows in one repeat."""
