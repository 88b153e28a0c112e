"""What a saved model made of each instance, file by file."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from raypath.models.base import Model
from raypath.models.combining.base import Combination
from raypath.models.saving.saved_model import SavedModel
from raypath.storage.bags import Bag, StoredBag
from raypath.study.model_settings import NetworkSettings
from raypath.training.patients import Patient

_AVERAGING = ("mean_mil", "projection")


class Attended(NamedTuple):
    """One file's instances and their attention. The weights of all a patient's files add up to 1."""

    stored: StoredBag
    bag: Bag
    weights: np.ndarray

    def in_scene(self, scene: int) -> tuple[np.ndarray, np.ndarray]:
        """The level-0 boxes and the weights of one scene's tiles."""
        rows = self.bag.scenes == scene
        return self.bag.records["box"][rows], self.weights[rows]


def attention_of(model: SavedModel, patient: Patient) -> dict[str, list[Attended]]:
    """The attention on each of a patient's files, by input, averaged over the networks that have any.

    An input that the model only averages has no entry: even shares would look like a finding. Nor have cells, which
    are scored one by one. Where a network looks at a sample of the tiles, the bag holds only those.
    """
    found: dict[str, list[np.ndarray]] = defaultdict(list)
    is_sampled: dict[str, bool] = {}
    for leaf in leaves_of(model):
        if not isinstance(settings := leaf.settings, NetworkSettings):
            continue
        names = [
            name
            for name, given in leaf.inputs.items()
            if name in patient.bags and given.instance != "row" and settings.aggregator_of(name) not in _AVERAGING
        ]
        attention = leaf.attention(patient) if names else {}
        for name in names:
            found[name].append(attention[name])
            is_sampled[name] = is_sampled.get(name, True) and settings.reads_pixels
    return {
        name: list(_by_file(patient, name, np.mean(each, axis=0), is_sampled=is_sampled[name]))
        for name, each in found.items()
    }


def leaves_of(model: SavedModel) -> Iterator[Model]:
    """The models that have a say in its answer, with every stack and ensemble taken apart."""
    waiting = list(model.members)
    while waiting:
        if isinstance(member := waiting.pop(0), Combination):
            waiting += member.voters
        else:
            yield member


def _by_file(patient: Patient, name: str, weights: np.ndarray, *, is_sampled: bool) -> Iterator[Attended]:
    for stored in patient.bags[name]:
        bag = stored.read()
        own, weights = np.split(weights, [len(bag.features)])
        if isinstance(stored, StoredBag):
            yield Attended(stored, bag.among(own > 0), own[own > 0]) if is_sampled else Attended(stored, bag, own)
