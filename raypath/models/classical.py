"""Classical learners on one row per patient, with their settings chosen by inner cross-validation."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import softmax

from raypath.evaluation.metrics import log_loss
from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.models.base import Curves, Model, labels_of
from raypath.models.learners.base import Examples, Learner
from raypath.models.learners.catalogue import LEARNERS
from raypath.models.linear import inner_folds
from raypath.models.pooled import Pooler
from raypath.storage import files
from raypath.storage.files import Arrays
from raypath.study.classical_settings import ClassicalChoice

_LOG_SCALES = (-3, 3)


class Classical(Model[ClassicalChoice]):
    """A learner, and the scale that turns its scores into probabilities."""

    @property
    def _learner(self) -> Learner:
        return LEARNERS[self.settings.model]

    def _fit(self, train: Sequence[Patient], val: Sequence[Patient], context: Context) -> Curves:
        patients = [*train, *val] if context.train_on_val else train
        self._pooler, rows = Pooler.fit(self.inputs, patients)
        present, labels = np.unique(labels_of(patients), return_inverse=True)
        examples = Examples(rows, labels, len(present), self._pooler.widths, context.seed, context.threads or 1)
        chosen, scale = self._choose(examples, [patient.group for patient in patients])
        self._own, self._is_scaled = {"present": present, "scale": np.array(scale or 1.0)}, scale is not None
        if len(patients) > len(train):
            can_learn = len(set(labels[: len(train)])) == len(present) > 1
            self._fitted = self._learner.fit(examples.among(np.arange(len(train))), **chosen) if can_learn else {}
            self._held_out = self._probabilities(rows[0, len(train) :])
        self._fitted = self._learner.fit(examples, **chosen) if len(present) > 1 else {}
        return [{f"chosen_{name}": float(value) for name, value in chosen.items()}]

    def calibrate(self, val: Sequence[Patient], held_out: np.ndarray) -> None:
        """Inner cross-validation has calibrated it on far more patients, and these few would only add noise."""
        if not self._is_scaled:
            super().calibrate(val, held_out)

    def _choose(self, examples: Examples, groups: list[str]) -> tuple[dict[str, Any], float | None]:
        """The candidate and scale with the least loss on held-out patients, whose copies were held out with them."""
        learner, given = self._learner, self.settings.given()
        choices = learner.choices | {name: (value,) for name, value in given.items()}
        candidates = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
        folds = inner_folds(examples.labels, examples.seed, groups)
        if not folds or (len(candidates) == 1 and learner.is_calibrated):
            return {name: values[len(values) // 2] for name, values in choices.items()}, None

        def tried(candidate: dict[str, Any]) -> tuple[float, float]:
            scored = [
                (
                    examples.labels[held],
                    learner.scores(learner.fit(examples.among(kept), **candidate), examples.rows[0, held]),
                )
                for kept, held in folds
            ]

            def loss(log_scale: float) -> float:
                return sum(log_loss(labels, softmax(np.exp(log_scale) * scores, axis=1)) for labels, scores in scored)

            log_scale = 0 if learner.is_calibrated else minimize_scalar(loss, bounds=_LOG_SCALES).x
            return loss(log_scale), float(np.exp(log_scale))

        (_, scale), best = min(((tried(candidate), candidate) for candidate in candidates), key=lambda own: own[0][0])
        return best, scale

    def _predict(self, patients: Sequence[Patient]) -> np.ndarray:
        return self._probabilities(self._pooler(patients))

    def _probabilities(self, rows: np.ndarray) -> np.ndarray:
        scores = np.full((len(rows), len(self.classes)), -np.inf)
        scores[:, self._own["present"]] = self._learner.scores(self._fitted, rows) if self._fitted else 0
        return softmax(self._own["scale"] * scores, axis=1)

    def _state(self) -> Arrays:
        return self._pooler.state() | files.prefixed("own", self._own) | files.prefixed("learner", self._fitted)

    def _restore(self, state: Arrays) -> None:
        self._pooler = Pooler.restore(self.inputs, state)
        self._own, self._fitted = files.unprefixed("own", state), files.unprefixed("learner", state)
