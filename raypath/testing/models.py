"""Checks of what every model must do."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from raypath.encoders.catalogue import image_encoder
from raypath.errors import RunError
from raypath.models.base import Model
from raypath.models.saving.drift import DriftReference
from raypath.models.saving.saved_model import Card, load_model, save_model, save_weights
from raypath.testing.assertions import require, require_close
from raypath.testing.examples import Examples, new_model
from raypath.training.context import Context
from raypath.training.patients import Patient, labels_of

_CLASSES = 3
_LEAST_ACCURACY = 0.9


def check_model(name: str, /, examples: Examples | None = None, **settings: Any) -> None:
    """Checks that a model learns, scores each patient alone, follows its seed, and is saved whole and without ids.

    Args:
        name: As in a study's `models`.
        examples: Needed only for a model that reads none of features, reports and tables.
        settings: Its other keys, such as `epochs=6`.
    """
    examples = examples or Examples.planted()
    model, same_seed, unfitted = (new_model({"model": name} | settings, _CLASSES, examples.inputs) for _ in range(3))
    model.fit(examples.train, examples.val, Context())
    _check_accuracy(model, examples.test)
    _check_patients_are_scored_alone(model, examples.test)
    _check_attention(model, examples.test[0])
    _check_saving(model, examples.test)
    _check_an_input_that_nobody_has(unfitted)
    same_seed.fit(examples.train, examples.val, Context(cache_bytes=0))
    rule = "The same `context.seed` must give the same model."
    require_close(same_seed.predict(examples.test), model.predict(examples.test), rule, atol=1e-6)


def _check_accuracy(model: Model, patients: Sequence[Patient]) -> None:
    readable = [patient for patient in patients if model.reads(patient)]
    accuracy = np.mean(model.predict(readable).argmax(1) == labels_of(readable))
    require(accuracy >= _LEAST_ACCURACY, f"It must find a planted signal, but its accuracy is {accuracy:.2f}.")


def _check_patients_are_scored_alone(model: Model, patients: Sequence[Patient]) -> None:
    patients = [*patients[:6], Patient("nothing", {})]
    together = model.predict(patients)
    alone = [model.predict([patient])[0] for patient in patients]
    require_close(together.sum(1), 1, "Each patient's probabilities must sum to 1.", atol=1e-6)
    require_close(together, alone, "A prediction must not depend on the other patients.", atol=1e-6)
    require_close(together[-1], 1 / _CLASSES, "A patient with no input must get the class shares.", atol=0)


def _check_attention(model: Model, patient: Patient) -> None:
    attention = model.attention(patient)
    require(set(attention) == set(model.inputs), "Attention must cover each input that the patient has.")
    for name, shares in attention.items():
        require(shares.shape == (len(patient.read(name).features),), "Attention must have a share for each instance.")
        require_close(shares.sum(), 1, "Attention must sum to 1.", atol=1e-5)


def _check_saving(model: Model, patients: Sequence[Patient]) -> None:
    recipes = {name: {"settings": settings.model_dump()} for name, settings in model.inputs.items()}
    backbones = {name: asdict(image_encoder(name)) for name in model.settings.backbones}
    card = Card(settings=model.settings, classes=model.classes, patient="id", recipes=recipes, backbones=backbones)
    expected = model.predict(patients)
    with tempfile.TemporaryDirectory() as scratch:
        save_weights(f"{scratch}/fit", model, [Patient("secret-id", {})], DriftReference({}))
        save_model(f"{scratch}/model", {"0": (card, f"{scratch}/fit")})
        for folder in ("model", "model/fold-0"):
            loaded = load_model(f"{scratch}/{folder}")
            require_close(loaded.predict(patients), expected, "A saved model must predict as before.", atol=1e-7)
            require(loaded.has_seen("secret-id") and not loaded.has_seen("other"), "It must know who trained it.")
        stored = b"".join(path.read_bytes() for path in Path(scratch).glob("model/**/*.*"))
    require(b"secret-id" not in stored, "A saved model must hold no patient's id.")
    require(b"finding" not in stored, "A saved model must hold no word of a report.")


def _check_an_input_that_nobody_has(unfitted: Model) -> None:
    message = ""
    try:
        unfitted.fit([Patient(str(number), {}, number % _CLASSES) for number in range(6)], [], Context())
    except RunError as error:
        message = str(error)
    require("No training patient has a usable" in message, "An input that nobody has must be an error that says so.")
