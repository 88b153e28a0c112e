"""Fits models to bags held in memory, through the interface that studies use."""

from collections.abc import Sequence

import numpy as np

from raypath.models.base import Model, ModelSetup
from raypath.models.factory import create_model
from raypath.storage.bags import Bag
from raypath.study.settings import Study
from raypath.tasks import Classification
from raypath.testing.examples import InMemoryBag
from raypath.training.context import Context
from raypath.training.patients import Patient


def patient(name: object, features: np.ndarray, label: int) -> Patient:
    """Returns a patient with one bag, held in memory."""
    return Patient(str(name), {"bag": [InMemoryBag(Bag(features.astype(np.float32)))]}, int(label))


def fit(entry: str | dict, train: Sequence[Patient], val: Sequence[Patient], seed: int) -> Model:
    """Fits the model that an entry of a study's `models` describes."""
    inputs = {"bag": {"kind": "features", "column": "file"}}
    study = Study(name="bags", cohort="unused", patient="id", label="label", inputs=inputs, models=[entry])
    model = create_model(
        study.candidates[0].settings, ModelSetup(Classification(("negative", "positive")), study.inputs)
    )
    model.fit(train, val, Context(seed=seed, threads=1))
    return model
