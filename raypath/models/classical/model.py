"""Classical learners on one row per patient, with their settings chosen by inner cross-validation."""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

from raypath.models.base import Curves, Model
from raypath.models.classical.learners.base import Examples, Learner
from raypath.models.classical.learners.catalogue import LEARNERS
from raypath.models.cross_validation import Hyperparameters, choose, inner_folds_of
from raypath.models.pooled import Pooler
from raypath.storage import files
from raypath.storage.files import Arrays
from raypath.study.classical_settings import ClassicalChoice
from raypath.training.context import Context
from raypath.training.patients import Patient, labels_of


class Classical(Model[ClassicalChoice]):
    """A learner, and the scale that turns its scores into probabilities."""

    balances_classes = True

    @property
    def _learner(self) -> Learner:
        return LEARNERS[self.settings.model]

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        patients = [*train, *val] if context.train_on_val else train
        self._pooler, rows = Pooler.fit(self.inputs, patients)
        present, labels = np.unique(labels_of(patients), return_inverse=True)
        examples = Examples(rows, labels, len(present), self._pooler.widths, context.seed, context.threads or 1)
        # The classes that the learner's scores stand for, and the factor that makes them log probabilities.
        self._score_mapping = {"present": present, "scale": np.array(1.0)}
        chosen = self._choose(examples, patients, context)
        if len(patients) > len(train):
            can_learn = len(set(labels[: len(train)])) == len(present) > 1
            self._fitted = self._learner.fit(examples.among(np.arange(len(train))), **chosen) if can_learn else {}
            self._held_out = self._probabilities(rows[0, len(train) :])
        self._fitted = self._learner.fit(examples, **chosen) if len(present) > 1 else {}
        return [{f"chosen_{name}": float(value) for name, value in chosen.items()}]

    def _choose(self, examples: Examples, patients: Sequence[Patient], context: Context) -> Hyperparameters:
        """The settings that do best in inner folds, where a patient's copies are held out with them."""
        learner, given = self._learner, self.settings.given()
        choices = learner.choices | {name: (value,) for name, value in given.items()}

        def score(candidate: Hyperparameters, kept: np.ndarray, held: np.ndarray) -> np.ndarray:
            return learner.scores(learner.fit(examples.among(kept), **candidate), examples.rows[0, held])

        folds = inner_folds_of(patients, self.task, context)
        best = choose(choices, score, examples.labels, folds, is_calibrated=learner.is_calibrated)
        self._score_mapping["scale"] = np.array(best.scale)
        if best.probabilities is not None:
            to_all_classes = np.eye(len(self.classes))[self._score_mapping["present"]]
            self._cross_validated = patients, best.probabilities @ to_all_classes
        return best.candidate

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        return self._probabilities(self._pooler(patients))

    def _probabilities(self, rows: np.ndarray) -> np.ndarray:
        scores = np.full((len(rows), len(self.classes)), -np.inf)
        scores[:, self._score_mapping["present"]] = self._learner.scores(self._fitted, rows) if self._fitted else 0
        return softmax(self._score_mapping["scale"] * scores, axis=1)

    def _state(self) -> Arrays:
        return {
            **self._pooler.state(),
            **files.prefixed("own", self._score_mapping),
            **files.prefixed("learner", self._fitted),
        }

    def _restore(self, state: Arrays) -> None:
        self._pooler = Pooler.restore(self.inputs, state)
        self._score_mapping = files.unprefixed("own", state)
        self._fitted = files.unprefixed("learner", state)
