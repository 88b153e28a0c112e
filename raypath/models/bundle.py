"""Saved models: JSON and safetensors, so that loading one cannot run code.

`model.json` describes the model and how each input is prepared. A fold's folder has `weights.safetensors` beside it;
a whole study's model lists its `fold-<k>` folders and averages them.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, TypeAdapter

from raypath.errors import InputError
from raypath.learning.patients import Patient
from raypath.models.base import Model, Task
from raypath.models.registry import create_model
from raypath.storage import files
from raypath.study.input_settings import InputSettings
from raypath.study.model_settings import ModelSettings

MODEL_FORMAT = 1
_WEIGHTS = "weights.safetensors"


class Card(BaseModel, frozen=True):
    """The content of `model.json`.

    Attributes:
        settings: The study's entry for this model.
        classes: In the order of the probabilities.
        patient: The cohort's id column.
        recipes: How each input's files become bags.
        synthetic: Whether it was trained on synthetic data.
        folds: The folders that it averages, if it is not itself one fold.
    """

    format: int = MODEL_FORMAT
    settings: ModelSettings
    classes: tuple[str, ...]
    patient: str
    recipes: dict[str, dict[str, Any]]
    synthetic: bool = False
    folds: tuple[str, ...] = ()

    def unfitted(self) -> Model:
        """A new model of this description."""
        inputs = {name: recipe["settings"] for name, recipe in self.recipes.items()}
        return create_model(
            self.settings, Task(self.classes, TypeAdapter(dict[str, InputSettings]).validate_python(inputs))
        )


@dataclass(frozen=True)
class SavedModel:
    """One fold's model, or the average of several."""

    card: Card
    members: list[Model]
    seen: frozenset[int]

    def predict(self, patients: Sequence[Patient]) -> np.ndarray:
        """Class probabilities (patients, classes), in the order of `card.classes`."""
        return np.mean([member.predict(patients) for member in self.members], axis=0)

    def has_seen(self, patient_id: str) -> bool:
        """Whether a patient of this id was used to train or validate it."""
        return _hashed(patient_id) in self.seen


def save_weights(folder: str, model: Model, seen: Sequence[Patient]) -> None:
    """Saves what a model fitted, with hashes of the ids of the patients that shaped it."""
    hashes = np.array(sorted(_hashed(patient.id) for patient in seen), np.int64)
    files.write_arrays(f"{folder}/{_WEIGHTS}", {"seen": hashes, **files.prefixed("model", model.state())})


def save_model(folder: str, card: Card, weights_by_fold: Mapping[str, str]) -> None:
    """Replaces a folder by the model that averages these folds, given as folders that `save_weights` wrote to."""
    files.remove_folder(folder)
    names = tuple(f"fold-{fold}" for fold in weights_by_fold)
    for name, source in zip(names, weights_by_fold.values(), strict=True):
        files.write_bytes(f"{folder}/{name}/{_WEIGHTS}", files.read_bytes(f"{source}/{_WEIGHTS}"))
        files.write_json(f"{folder}/{name}/model.json", card.model_dump(mode="json"))
    files.write_json(f"{folder}/model.json", card.model_dump(mode="json") | {"folds": names})


def load_model(folder: str | os.PathLike[str]) -> SavedModel:
    """Loads `models/<name>` or one of its folds, from a folder or S3."""
    uri = files.resolve(os.fspath(folder), str(Path.cwd()))
    saved = files.read_json(f"{uri}/model.json")
    if saved is None:
        raise InputError(f"{uri} has no whole model.json. Give a folder under a study's models/.")
    if saved["format"] > MODEL_FORMAT:
        raise InputError(f"{uri} was saved by a newer raypath (model format {saved['format']}). Upgrade raypath.")
    card = Card(**saved)
    members, seen = [], set()
    for fold in [f"{uri}/{name}" for name in card.folds] or [uri]:
        arrays = files.read_arrays(f"{fold}/{_WEIGHTS}")
        if arrays is None:
            raise InputError(f"{fold}/{_WEIGHTS} is missing or damaged. Copy the model again.")
        members.append(card.unfitted())
        members[-1].restore(files.unprefixed("model", arrays))
        seen.update(arrays["seen"].tolist())
    return SavedModel(card, members, frozenset(seen))


def _hashed(patient_id: str) -> int:
    return int.from_bytes(hashlib.sha256(f"raypath patient {patient_id}".encode()).digest()[:8], signed=True)
