"""A patient whose bags are read only once, for asking a model about many variants of that patient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from raypath.storage.bags import Bag, LazyBag, StoredBag
from raypath.training.patients import Patient


def remembered(patient: Patient, most_instances: Mapping[str, int] | None = None) -> Patient:
    """The patient with bags that stay in memory once they are read.

    Of each input that `most_instances` names, they hold only a fixed sample of about that size.
    """
    limits = most_instances or {}
    bags = {name: _remembered_bags(listed, limits.get(name)) for name, listed in patient.bags.items()}
    return _RememberedPatient(**vars(replace(patient, bags=bags)))


def _remembered_bags(bags: Sequence[LazyBag], most_instances: int | None) -> list[LazyBag]:
    total = sum(bag.manifest.instances for bag in bags if isinstance(bag, StoredBag))
    share = most_instances / total if most_instances and total > most_instances else 1

    def remember(bag: StoredBag) -> StoredBag:
        instances = max(1, round(bag.manifest.instances * share))
        return _RememberedBag(bag.folder, bag.manifest.model_copy(update={"instances": instances}))

    return [remember(bag) if isinstance(bag, StoredBag) else bag for bag in bags]


class _RememberedPatient(Patient):
    @property
    def is_stored(self) -> bool:
        """False, since reading ahead in threads would only slow down the scoring of its variants."""
        return False


@dataclass(frozen=True)
class _RememberedBag(StoredBag):
    """A stored bag that is read once, and sampled down to the number of instances in its manifest."""

    def read(self) -> Bag:
        return self._bag

    def read_text(self) -> str:
        return self._text

    @cached_property
    def _bag(self) -> Bag:
        bag = super().read()
        if self.manifest.instances == len(bag.features):
            return bag
        return bag.among(np.sort(np.random.default_rng(0).permutation(len(bag.features))[: self.manifest.instances]))

    @cached_property
    def _text(self) -> str:
        return super().read_text()
