"""Saved models: JSON and safetensors, so that loading one cannot run code.

`model.json` describes the model and how each input is prepared. A fold's folder has `weights.safetensors` beside it;
a whole study's model lists its `fold-<k>` folders and averages them.
"""

import os
import re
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
from raypath.storage.files import Arrays
from raypath.study.model_settings import ModelSettings

MODEL_FORMAT = 1
_WEIGHTS = "weights.safetensors"


class Card(BaseModel, frozen=True):
    """The content of `model.json`.

    Attributes:
        settings: The study's entry for this model. Each fold has its own, and after a sweep they may differ.
        classes: In the order of the probabilities.
        patient: The cohort's id column.
        recipes: How each input's files become bags.
        backbones: The pretrained networks that it started from, by their names in the settings.
        synthetic: Whether it was trained on synthetic data.
        folds: The folders that it averages, if it is not itself one fold.
    """

    format: int = MODEL_FORMAT
    settings: ModelSettings
    classes: tuple[str, ...]
    patient: str
    recipes: dict[str, dict[str, Any]]
    backbones: dict[str, dict[str, Any]] = {}
    synthetic: bool = False
    folds: tuple[str, ...] = ()

    def unfitted(self) -> Model:
        """A new model of this description."""
        inputs = {name: recipe["settings"] for name, recipe in self.recipes.items()}
        encoders = {name: recipe["encoder"] for name, recipe in self.recipes.items() if "encoder" in recipe}
        task = {"classes": self.classes, "inputs": inputs, "encoders": encoders, "backbones": self.backbones}
        return create_model(self.settings, TypeAdapter(Task).validate_python(task))


@dataclass(frozen=True)
class SavedModel:
    """One fold's model, or the average of several."""

    card: Card
    members: list[Model]
    seen: frozenset[int]

    def predict(self, patients: Sequence[Patient]) -> np.ndarray:
        """Class probabilities (patients, classes), in the order of `card.classes`."""
        given = {name for patient in patients for name in patient.bags}
        for name in set(self.card.recipes) - given:
            if (variant := re.fullmatch(r"(.+)\.\d+", name)) and variant[1] in given:
                raise InputError(
                    f"A sweep chose other settings for '{variant[1]}' than these patients were prepared with. Predict "
                    "from raw files with the registered model, or use `raypath.tune(study).trained.prepared.patients`."
                )
        return np.mean([member.predict(patients) for member in self.members], axis=0)

    def has_seen(self, patient_id: str) -> bool:
        """Whether a patient of this id was used to train or validate it."""
        return files.hashed(patient_id) in self.seen


def save_weights(folder: str, model: Model, seen: Sequence[Patient]) -> None:
    """Saves what a model fitted, with hashes of the ids of the patients that shaped it."""
    hashes = np.array(sorted(files.hashed(patient.id) for patient in seen), np.int64)
    files.write_arrays(f"{folder}/{_WEIGHTS}", {"seen": hashes, **files.prefixed("model", model.state())})


def read_state(folder: str) -> tuple[Arrays, list[int]]:
    """What `save_weights` saved: the model's state, and the hashed ids."""
    arrays = files.read_arrays(f"{folder}/{_WEIGHTS}")
    if arrays is None:
        raise InputError(f"{folder}/{_WEIGHTS} is missing or damaged. Copy the model again, or train it again.")
    return files.unprefixed("model", arrays), arrays["seen"].tolist()


def save_model(folder: str, folds: Mapping[str, tuple[Card, str]]) -> None:
    """Replaces a folder by the model that averages folds, each a card and the folder that has its weights."""
    files.remove_folder(folder)
    for name, (card, source) in folds.items():
        files.write_bytes(f"{folder}/fold-{name}/{_WEIGHTS}", files.read_bytes(f"{source}/{_WEIGHTS}"))
        files.write_json(f"{folder}/fold-{name}/model.json", card.model_dump(mode="json"))
    cards = [card for card, _ in folds.values()]
    recipes = {name: recipe for card in cards for name, recipe in card.recipes.items()}
    whole = {"recipes": recipes, "folds": [f"fold-{name}" for name in folds]}
    files.write_json(f"{folder}/model.json", cards[0].model_dump(mode="json") | whole)


def load_model(folder: str | os.PathLike[str]) -> SavedModel:
    """Loads `models/<name>` or one of its folds, from a folder or S3."""
    uri = files.resolve(os.fspath(folder), str(Path.cwd()))
    saved = files.read_json(f"{uri}/model.json")
    if saved is None:
        raise InputError(f"{uri} has no whole model.json. Give a folder under a study's models/.")
    if saved["format"] > MODEL_FORMAT:
        raise InputError(f"{uri} was saved by a newer raypath (model format {saved['format']}). Upgrade raypath.")
    card = Card(**saved)
    if card.folds:
        folds = [load_model(f"{uri}/{name}") for name in card.folds]
        return SavedModel(card, [fold.members[0] for fold in folds], frozenset().union(*(fold.seen for fold in folds)))
    model, (state, seen) = card.unfitted(), read_state(uri)
    model.restore(state)
    return SavedModel(card, [model], frozenset(seen))
