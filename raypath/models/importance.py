"""How much worse a model does on test patients when each gets another's value in one column of a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raypath.learning.patients import Patient
from raypath.models.base import Model
from raypath.models.bundle import Card
from raypath.storage.bags import Bag, HeldRows

MAX_COLUMNS = 100
MEASURES = ("loss", "error_rate")
_VARIANTS_PER_PATIENT, _MAX_REPEATS = 100, 10


def columns_of(card: Card) -> list[tuple[str, str]]:
    """The input and name of each column that is shuffled. A wider table holds measured features, not findings."""
    tables = {name: own["numeric"] + own["categorical"] for name, own in card.recipes.items() if "numeric" in own}
    if card.settings.reads_pixels:  # scoring those a hundred times over would cost more than training
        return []
    return [(name, column) for name, own in tables.items() if len(own) <= MAX_COLUMNS for column in own]


def permutation_importance(model: Model, card: Card, patients: Sequence[Patient], seed: int) -> np.ndarray:
    """Each patient's rise in each of `MEASURES` (patients, columns, measures). NaN where there is nothing to swap."""
    columns, rng = columns_of(card), np.random.default_rng(seed)
    repeats = min(_MAX_REPEATS, _VARIANTS_PER_PATIENT // len(columns) + 1)
    rises, before = np.full((len(patients), len(columns), len(MEASURES)), np.nan), _measures(model, patients)
    for place, (name, column) in enumerate(columns):
        having = [row for row, patient in enumerate(patients) if name in patient.bags]
        if len(having) < 2:
            continue
        position = [own for table, own in columns if table == name].index(column)
        donors = (np.arange(len(having)) + rng.integers(1, len(having), (repeats, len(having)))) % len(having)
        variants = [
            _given(patients[row], patients[having[donor]], name, position)
            for drawn in donors
            for row, donor in zip(having, drawn, strict=True)
        ]
        rises[having, place] = _measures(model, variants).reshape(repeats, len(having), -1).mean(0) - before[having]
    return rises


def _given(patient: Patient, donor: Patient, name: str, position: int) -> Patient:
    """The patient with the donor's value. Positions count the numbers, and then the categories."""
    own, other = patient.read(name), donor.read(name)
    numbers, levels = own.features.copy(), own.records["levels"].copy()
    if (category := position - numbers.shape[1]) < 0:
        numbers[:, position] = other.features[0, position]
    else:
        levels[:, category] = other.records["levels"][0, category]
    return replace(patient, bags={**patient.bags, name: [HeldRows(Bag(numbers, {"levels": levels}))]})


def _measures(model: Model, patients: Sequence[Patient]) -> np.ndarray:
    probabilities, labels = model.predict(patients), np.array([patient.label for patient in patients])
    losses = -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-6))
    return np.column_stack([losses, probabilities.argmax(1) != labels])
