"""A fit is one model on one fold. It is keyed on all that shapes it, so a finished one is never repeated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from raypath.learning.context import Context
from raypath.learning.patients import Patient
from raypath.models.base import Curves
from raypath.models.bundle import Card, save_weights
from raypath.models.registry import FITTING_VERSION
from raypath.storage import files
from raypath.study.splits import Fold


@dataclass(frozen=True)
class Fitted:
    """What a fit found: each epoch's scores, and probabilities (test patients, classes)."""

    curves: Curves
    probabilities: np.ndarray


@dataclass(frozen=True)
class Fit:
    """A model to fit on a fold by a team of `team_size` workers, and the folder for what comes of it."""

    card: Card
    fold: Fold
    seed: int
    team_size: int
    folder: str

    @classmethod
    def keyed(
        cls, card: Card, fold: Fold, patients: Mapping[str, Patient], seed: int, team_size: int, output: str
    ) -> "Fit":
        groups = [
            [
                [patient, patients[patient].label]
                + [[bag.key for bag in patients[patient].bags.get(name, ())] for name in card.settings.inputs]
                for patient in group
            ]
            for group in (fold.train, fold.val, fold.test)
        ]
        settings = card.settings.model_dump(exclude={"name"})
        key = files.key_of(FITTING_VERSION, settings, card.classes, card.recipes, groups, seed, team_size)
        return cls(card, fold, seed, team_size, f"{output}/cache/fits/{key}")

    def result(self) -> Fitted | None:
        """What the fit found, if it has finished."""
        found = files.read_json(f"{self.folder}/fit.json")
        return found and Fitted(found["curves"], np.array(found["probabilities"]).reshape(-1, len(self.card.classes)))

    def run(self, patients: Mapping[str, Patient], context: Context) -> None:
        """Fits, resuming from a checkpoint if there is one. The team's first member then tests and saves."""
        train, val, test = ([patients[p] for p in group] for group in (self.fold.train, self.fold.val, self.fold.test))
        checkpoints = f"{self.folder}/checkpoints"
        model = self.card.unfitted()
        curves = model.fit(train, val, replace(context, seed=self.seed, checkpoints=checkpoints))
        if context.team.rank == 0:
            save_weights(self.folder, model, train + val)
            files.write_json(
                f"{self.folder}/fit.json", {"curves": curves, "probabilities": model.predict(test).tolist()}
            )
            files.remove_folder(checkpoints)
