"""What an input, a passage or a table's column is worth to one prediction: the change when it is withheld.

This asks only that a model predicts, so it serves those without attention too.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raypath.models.saving.saved_model import Card, SavedModel
from raypath.storage.bags import Bag, InMemoryRows, StoredBag
from raypath.training.patients import Patient

SAMPLED_CELLS = 256
_MAX_PARTS, _MIN_PARTS = 100, 4
# Every part that is withheld costs a pass over all the patient's other instances.
_INSTANCES_PER_INPUT = 200_000
_SENTENCE = re.compile(r"\S.*?(?:[.;!?](?=\s)|$)", re.MULTILINE)
_NO_LEVEL = 0


class Effect(NamedTuple):
    """The predicted class's probability without something, and the log-odds that it adds to that class."""

    without: float
    log_odds: float


class Passage(NamedTuple):
    """Some characters of one of a patient's reports, counted by `source`."""

    source: int
    first: int
    end: int


@dataclass(frozen=True)
class _Report:
    """A report in memory."""

    bag: Bag
    text: str
    key: str = ""

    def read(self) -> Bag:
        return self.bag

    def read_text(self) -> str:
        return self.text

    def without(self, passage: Passage) -> "_Report":
        first, end = self.bag.records["span"].T
        kept = np.flatnonzero((first < passage.first) | (end > passage.end))
        return _Report(self.bag.among(kept), f"{self.text[: passage.first]}\n{self.text[passage.end :]}")


def patient_for(card: Card, patient: Patient) -> Patient:
    """The patient with only the inputs that a model reads."""
    return replace(patient, bags={name: own for name, own in patient.bags.items() if name in card.recipes})


def input_effects(model: SavedModel, patient: Patient, label: int) -> dict[str, Effect]:
    """Each input's effect. Without its only input, a model gives the class shares of its training patients."""
    groups = {name: model.card.given_name(name) for name in patient.bags}
    variants = [
        replace(patient, bags={name: own for name, own in patient.bags.items() if groups[name] != group})
        for group in dict.fromkeys(groups.values())
    ]
    return dict(zip(dict.fromkeys(groups.values()), _effects(model, patient, variants, label), strict=True))


def passage_effects(
    model: SavedModel, patient: Patient, name: str, label: int, *, by_sentence: bool
) -> dict[Passage, Effect]:
    """Each passage's effect, or each sentence's for a model that reads words. Too many are withheld in runs."""
    reports = [_Report(bag.read(), bag.read_text()) for bag in patient.bags[name]]
    passages = []
    for source, report in enumerate(reports):
        spans = np.array([own.span() for own in _SENTENCE.finditer(report.text)] if by_sentence else [])
        spans = spans if len(spans) else report.bag.records["span"]
        runs = np.array_split(spans, min(len(spans), max(1, _affordable_parts(patient) // len(reports))))
        passages += [Passage(source, int(run[0, 0]), int(run[-1, 1])) for run in runs]
    if len(passages) < 2:
        return {}
    variants = []
    for passage in passages:
        left = [own.without(passage) if source == passage.source else own for source, own in enumerate(reports)]
        variants.append(replace(patient, bags={**patient.bags, name: left}))
    return dict(zip(passages, _effects(model, patient, variants, label), strict=True))


def column_effects(model: SavedModel, patient: Patient, name: str, label: int) -> dict[str, Effect]:
    """Each column's effect, where a number is replaced by the training median and a category by none."""
    recipe, rows = model.card.recipes[name], patient.read(name)
    columns = [*recipe["numeric"], *recipe["categorical"]]
    if len(columns) > _affordable_parts(patient):
        return {}
    variants = []
    for position in range(len(columns)):
        numbers, levels = rows.features.copy(), rows.records["levels"].copy()
        if (category := position - numbers.shape[1]) < 0:
            numbers[:, position] = np.nan
        else:
            levels[:, category] = _NO_LEVEL
        variants.append(replace(patient, bags={**patient.bags, name: [InMemoryRows(Bag(numbers, {"levels": levels}))]}))
    return dict(zip(columns, _effects(model, patient, variants, label), strict=True))


def _effects(model: SavedModel, patient: Patient, variants: Sequence[Patient], label: int) -> list[Effect]:
    probabilities = model.predict([patient, *variants])
    # Near certainty, a probability hardly moves while its odds do.
    own, others = probabilities[:, label], np.delete(probabilities, label, axis=1).sum(1)
    log_odds = np.log(own.clip(1e-12) / others.clip(1e-12))
    return list(map(Effect, own[1:].tolist(), (log_odds[0] - log_odds[1:]).tolist()))


def _affordable_parts(patient: Patient) -> int:
    bags = [bag for own in patient.bags.values() for bag in own]
    instances = sum(bag.manifest.instances if isinstance(bag, StoredBag) else 1 for bag in bags)
    return min(_MAX_PARTS, max(_MIN_PARTS, _INSTANCES_PER_INPUT // instances))
