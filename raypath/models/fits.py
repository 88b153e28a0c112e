"""A fit is one model on one fold. It is keyed on all that shapes it, so a finished one is never repeated."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from raypath.models.base import Curves, fit_calibrated
from raypath.models.controls import known_to
from raypath.models.factory import FITTING_VERSION
from raypath.models.importance import columns_of, permutation_importance
from raypath.models.saving.drift import DriftReference
from raypath.models.saving.saved_model import Card, read_weights, save_weights
from raypath.storage import files
from raypath.study.candidates import fingerprint_of
from raypath.study.splits import Fold
from raypath.training.context import Context
from raypath.training.patients import Patient


@dataclass(frozen=True)
class Fitted:
    """What a fit found: each epoch's scores, probabilities (test patients, classes), and `Model.hidden_inputs`."""

    curves: Curves
    probabilities: np.ndarray
    hidden_inputs: int


@dataclass(frozen=True)
class Fit:
    """A model to fit on a fold by a team of `group_size` workers, and the folder for what comes of it.

    The `members` of a stack or an ensemble are fits of their own, which it takes over if they have finished; so is the
    aligned form of a model that is misaligned only in testing. A sweep's trial is tested on its validation patients,
    and keeps no weights.
    """

    card: Card
    fold: Fold
    group_size: int
    folder: str
    members: tuple["Fit", ...] = ()
    is_trial: bool = False
    measures_importance: bool = True

    @classmethod
    def keyed(
        cls,
        card: Card,
        fold: Fold,
        patients: Mapping[str, Patient],
        group_size: int,
        output: str,
        members: Sequence["Fit"],
    ) -> "Fit":
        def seen_of(patient: Patient) -> list:
            keys = [[bag.key for bag in patient.bags.get(name, ())] for name in card.settings.inputs]
            group = [patient.duplicate_group, patient.site if fold.by_site else ""]
            return [patient.id, patient.label, keys or known_to(card.settings.model, patient), *group]

        groups = [[seen_of(patients[patient]) for patient in group] for group in (fold.train, fold.val, fold.test)]
        model = [
            fingerprint_of(card.settings),
            card.classes,
            card.recipes,
            card.backbones,
            [member.key for member in members],
        ]
        model += [plugin.code for plugin in card.plugins]
        key = files.key_of(FITTING_VERSION, model, groups, fold.seed, group_size)
        return cls(card, fold, group_size, f"{output}/cache/fits/{key}", tuple(members))

    @property
    def key(self) -> str:
        return self.folder.rpartition("/")[2]

    def without_importance(self) -> "Fit":
        """The same fit, less the time that shuffling table columns takes. Its folder must not pass for a whole one."""
        return replace(self, folder=f"{self.folder}-scores", measures_importance=False)

    def with_members(self) -> Iterator["Fit"]:
        """This fit, after all that it builds on."""
        for member in self.members:
            yield from member.with_members()
        yield self

    def result(self) -> Fitted | None:
        """What the fit found, if it has finished."""
        found = files.read_json(f"{self.folder}/fit.json")
        if found is None:
            return None
        probabilities = np.array(found["probabilities"]).reshape(-1, self.card.task.prediction_width)
        return Fitted(found["curves"], probabilities, found["hidden_inputs"])

    def cells(self) -> files.Arrays | None:
        """`Tested.cells` of a finished fit, if it scores cells."""
        return files.read_arrays(f"{self.folder}/cells.safetensors")

    def importance(self) -> np.ndarray | None:
        """`permutation_importance` of a finished fit, if it reads a table."""
        return (files.read_arrays(f"{self.folder}/importance.safetensors") or {}).get("rises")

    def run(self, patients: Mapping[str, Patient], context: Context) -> None:
        """Fits, resuming from a checkpoint if there is one, and tests. The team's first member then saves."""
        train, val, test = ([patients[p] for p in group] for group in (self.fold.train, self.fold.val, self.fold.test))
        checkpoints = f"{self.folder}/checkpoints"
        fitted = {n: member._state() for n, member in enumerate(self.members) if member.result()}
        model = self.card.unfitted()
        context = replace(context, seed=self.fold.seed, train_on_val=not self.is_trial, by_site=self.fold.by_site)
        curves, held_out = fit_calibrated(
            model, train, val, replace(context, checkpoints=checkpoints, fitted_members=fitted)
        )
        probabilities, cells = model.test(test, context)
        if context.process_group.rank == 0:
            if not self.is_trial:
                save_weights(self.folder, model, train + val, DriftReference.of(self.card.recipes, train + val))
                out_of_fold = {} if model.out_of_fold is None else {"out_of_fold": model.out_of_fold}
                files.write_arrays(f"{self.folder}/val.safetensors", {"held_out": held_out} | out_of_fold)
                if self.measures_importance and columns_of(self.card) and test:
                    rises = permutation_importance(model, self.card, test, self.fold.seed)
                    files.write_arrays(f"{self.folder}/importance.safetensors", {"rises": rises})
            if cells:
                files.write_arrays(f"{self.folder}/cells.safetensors", cells)
            answers = model.with_guesses(test, model.calibrated(test, probabilities), self.fold.seed)
            found = {"curves": curves, "probabilities": answers.tolist()}
            files.write_json(f"{self.folder}/fit.json", found | {"hidden_inputs": model.hidden_inputs})
            files.remove_folder(checkpoints)

    def _state(self) -> files.Arrays:
        return read_weights(self.folder).state | (files.read_arrays(f"{self.folder}/val.safetensors") or {})
