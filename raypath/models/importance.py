"""How much worse a model does on test patients when each gets another's value in one column of a table."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raypath.models.base import Model
from raypath.models.remembered import remembered
from raypath.models.saving.saved_model import Card
from raypath.storage.bags import Bag, InMemoryRows
from raypath.study.input_settings import MOST_FINDINGS
from raypath.training.patients import Patient

MEASURES = ("loss", "error_rate")
_INSTANCES_PER_PATIENT, _MAX_REPEATS = 200, 10
_ENOUGH_SWAPS = 2000  # for a column. In a large cohort, patients average out the draws' noise without repeats.


def columns_of(card: Card) -> list[tuple[str, str]]:
    """The input and name of each column that is shuffled. A wider table holds measured features, not findings."""
    instances = {name: card.instance_of(name) for name in card.recipes}
    # Scoring pixels a hundred times over would cost more than training.
    if card.settings.reads_pixels or "cell" in instances.values():
        return []
    tables = {
        name: recipe["numeric"] + recipe["categorical"]
        for name, recipe in card.recipes.items()
        if instances[name] == "row"
    }
    return [(name, column) for name, columns in tables.items() if len(columns) <= MOST_FINDINGS for column in columns]


def permutation_importance(model: Model, card: Card, patients: Sequence[Patient], seed: int) -> np.ndarray:
    """Each patient's rise in each of `MEASURES` (patients, columns, measures). NaN where there is nothing to swap."""
    columns, rng = columns_of(card), np.random.default_rng(seed)
    positions = [[own for table, own in columns if table == name].index(column) for name, column in columns]
    having = {name: [patient for patient in patients if name in patient.bags] for name in dict(columns)}
    rises = np.full((len(patients), len(columns), len(MEASURES)), np.nan)
    most_repeats = min(_MAX_REPEATS, math.ceil(_ENOUGH_SWAPS / max(1, len(patients))))
    for own_rises, stored in zip(rises, patients, strict=True):
        places = [place for place, (name, _) in enumerate(columns) if name in stored.bags and len(having[name]) > 1]
        if not places:
            continue
        bags = {name: stored.bags[name] for name in model.inputs if name in stored.bags}
        patient = remembered(replace(stored, bags=bags))
        instances = sum(len(bag.read().features) for own in patient.bags.values() for bag in own)
        repeats = min(most_repeats, _INSTANCES_PER_PATIENT // (len(places) * instances) + 1)
        variants = [
            _given(patient, _other(having[name], patient, rng), name, positions[place])
            for place in places
            for name in [columns[place][0]] * repeats
        ]
        measures = _measures(model, [patient, *variants])
        own_rises[places] = measures[1:].reshape(len(places), repeats, -1).mean(1) - measures[0]
    return rises


def _other(patients: Sequence[Patient], patient: Patient, rng: np.random.Generator) -> Patient:
    drawn = patients[int(rng.integers(len(patients) - 1))]
    return patients[-1] if drawn.id == patient.id else drawn


def _given(patient: Patient, donor: Patient, name: str, position: int) -> Patient:
    """The patient with the donor's value. Positions count the numbers, and then the categories."""
    own, other = patient.read(name), donor.read(name)
    numbers, levels = own.features.copy(), own.records["levels"].copy()
    if (category := position - numbers.shape[1]) < 0:
        numbers[:, position] = other.features[0, position]
    else:
        levels[:, category] = other.records["levels"][0, category]
    return replace(patient, bags={**patient.bags, name: [InMemoryRows(Bag(numbers, {"levels": levels}))]})


def _measures(model: Model, patients: Sequence[Patient]) -> np.ndarray:
    probabilities, labels = model.predict(patients), np.array([patient.label for patient in patients])
    losses = -np.log(probabilities[np.arange(len(labels)), labels].clip(1e-6))
    return np.column_stack([losses, probabilities.argmax(1) != labels])
