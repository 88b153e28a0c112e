"""The task of predicting which of several classes a patient has."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from raypath.errors import InputError
from raypath.evaluation import calibration, curves, selection
from raypath.evaluation.intervals import Bootstrap, Scored
from raypath.evaluation.metrics import METRICS, Predictions, balancing_weights
from raypath.tasks.base import Row, Task

if TYPE_CHECKING:
    from torch import Tensor

MAX_CLASSES = 200
# Class shares raised to this power are nearly equal, but still break a tie in favour of the largest class.
_FLATTENING_POWER = 1e-3
_LEAST_PRIOR = 1e-8


@dataclass(frozen=True)
class Classification(Task):
    """A task with classes. Outputs are logits, and predictions are probabilities.

    A target is a position in `classes`, or -1 if it is unknown.

    Attributes:
        classes: The classes' names, in the order of the probabilities.
        positive: The position of the class that precision, recall and F1 describe. Without it they are macro averages.
    """

    classes: tuple[str, ...]
    positive: int | None = None

    metrics = METRICS

    @classmethod
    def from_labels(cls, labels: Iterable[str], source: str) -> "Classification":
        """Returns the task whose classes are the distinct labels, sorted.

        `source` names the labels' file and column in an error.
        """
        classes = tuple(sorted(set(labels)))
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(
                f"{source} has {len(classes)} distinct labels. "
                f"Name a column with 2 to {MAX_CLASSES} classes as `label`."
            )
        return cls(classes)

    def parse_target(self, cell: str) -> int:
        return self.classes.index(cell)

    @property
    def stratum_names(self) -> tuple[str, ...]:
        return self.classes

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    @property
    def output_width(self) -> int:
        return len(self.classes)

    def losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return cross_entropies(outputs, targets)

    def validation_scores(self, targets: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
        return selection.validation_scores(targets, predictions)

    def selection_score(self, validation_scores: dict[str, float], metric: str) -> float:
        return selection.selection_score(validation_scores, metric)

    @property
    def prediction_width(self) -> int:
        return len(self.classes)

    def to_predictions(self, outputs: "Tensor") -> "Tensor":
        return outputs.softmax(1)

    def prior(self, targets: np.ndarray, *, balanced: bool) -> np.ndarray:
        shares = np.bincount(targets, minlength=len(self.classes)) / len(targets)
        if balanced:
            return calibration.tempered(shares[None], 1 / _FLATTENING_POWER)[0]
        return shares

    def fit_temperature(self, targets: np.ndarray, predictions: np.ndarray, *, balanced: bool) -> float:
        weights = balancing_weights(targets) if balanced else 1
        return calibration.fit_temperature(targets, predictions, weights)

    def fit_offsets(self, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray) -> np.ndarray:
        return calibration.fit_offsets(targets, predictions, prior)

    def neutral_offsets(self, targets: np.ndarray, predictions: np.ndarray, prior: np.ndarray) -> np.ndarray:
        return np.log(calibration.median_prediction(targets, predictions) / np.maximum(prior, _LEAST_PRIOR))

    def tempered(self, predictions: np.ndarray, temperature: float) -> np.ndarray:
        return calibration.tempered(predictions, temperature)

    def shifted(self, predictions: np.ndarray, offsets: np.ndarray) -> np.ndarray:
        return calibration.shifted(predictions, offsets)

    def test_predictions(
        self,
        targets: np.ndarray,
        predictions: np.ndarray,
        folds: np.ndarray,
        ids: np.ndarray | None = None,
        hospitals: np.ndarray | None = None,
    ) -> Predictions:
        return Predictions(targets, predictions, folds, self.positive, ids, hospitals)

    def bootstrap(self, repeats: Sequence[Scored], seed: int) -> Bootstrap:
        return Bootstrap(repeats, self.classes, seed)

    def target_columns(self, target: int) -> Row:
        return {"label": self.classes[target] if target >= 0 else ""}

    def prediction_columns(self, prediction: np.ndarray | None) -> Row:
        if prediction is None:
            predicted = None
            probabilities = [math.nan for _ in self.classes]
        else:
            predicted = self.classes[prediction.argmax()]
            probabilities = prediction.tolist()
        by_class = {f"p_{name}": value for name, value in zip(self.classes, probabilities, strict=True)}
        return {"predicted": predicted} | by_class

    @property
    def score_tables(self) -> Mapping[str, Callable[[Bootstrap], Iterable[Row]]]:
        return {"classes": self._class_rows}

    @property
    def curve_tables(self) -> Mapping[str, Callable[[Predictions], Iterable[Row]]]:
        return {
            "confusion": partial(curves.confusion_rows, classes=self.classes),
            "roc": partial(curves.roc_rows, classes=self.classes),
            "calibration": partial(curves.calibration_rows, classes=self.classes),
        }

    def _class_rows(self, bootstrap: Bootstrap) -> Iterator[Row]:
        """Yields the scores of each class against the rest."""
        for label, name in enumerate(self.classes):
            for estimate in bootstrap.class_estimates(label):
                yield {"class": name, **asdict(estimate)}


def cross_entropies(logits: "Tensor", labels: "Tensor") -> "Tensor":
    """Returns each patient's cross-entropy (patients,)."""
    from torch.nn import functional

    return functional.cross_entropy(logits, labels, reduction="none")
