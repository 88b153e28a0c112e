"""The patient as models take it, and a loader of patients' bags."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap

import numpy as np

from raypath.storage.bags import Bag, LazyBag, StoredBag, pool
from raypath.training.prefetch import prefetch

_READ_AHEAD_PATIENTS = 3


@dataclass(frozen=True)
class Patient:
    """A patient's bags by input. An input that the patient lacks has no entry; an unknown label is -1.

    Duplicates, which are patients who share identical content, all have the id of one of them as `duplicate_group`.
    """

    id: str
    bags: Mapping[str, Sequence[LazyBag]]
    label: int = -1
    site: str = ""
    duplicate_group: str = ""

    @property
    def group(self) -> str:
        """The id shared by patients who must be on the same side of a split."""
        return self.duplicate_group or self.id

    @property
    def is_stored(self) -> bool:
        """Whether any of the patient's bags has to be read from storage."""
        return any(isinstance(bag, StoredBag) for bags in self.bags.values() for bag in bags)

    def has_any(self, inputs: Iterable[str]) -> bool:
        return any(name in self.bags for name in inputs)

    def read(self, name: str) -> Bag:
        """Reads all the patient's files for an input as one bag."""
        return pool([bag.read() for bag in self.bags[name]])

    def read_text(self, name: str) -> str:
        """Reads the masked text of all the patient's reports for an input."""
        return "\n".join(bag.read_text() for bag in self.bags[name])


def labels_of(patients: Sequence[Patient]) -> np.ndarray:
    """Returns the patients' labels."""
    return np.array([patient.label for patient in patients], np.int64)


class BagLoader:
    """Reads patients' bags a few ahead of their use, and keeps as many as fit a fixed budget.

    Nothing is ever evicted: in shuffled epochs no bag is likelier to come next than another.
    """

    def __init__(self, read: Callable[[Patient], dict[str, Bag]], cache_bytes: float = 0) -> None:
        self._read = read
        self._spare_bytes = cache_bytes
        self._kept: dict[str, dict[str, Bag]] = {}

    def __call__(self, patients: Iterable[Patient]) -> Iterator[dict[str, Bag]]:
        """Yields each patient's bags, in order."""
        fetched = prefetch(self._fetch, patients, ahead=_READ_AHEAD_PATIENTS, is_in_memory=self._is_in_memory)
        return starmap(self._keep_if_room, fetched)

    def _is_in_memory(self, patient: Patient) -> bool:
        return patient.id in self._kept or not patient.is_stored

    def _fetch(self, patient: Patient) -> tuple[Patient, dict[str, Bag]]:
        if patient.id in self._kept:
            return patient, self._kept[patient.id]
        return patient, self._read(patient)

    def _keep_if_room(self, patient: Patient, bags: dict[str, Bag]) -> dict[str, Bag]:
        """Caches a patient's bags if they fit the budget, and returns them.

        It runs in the caller's thread and in the patients' order, so that what is kept does not depend on timing.
        """
        if patient.id in self._kept:
            return self._kept[patient.id]
        size_bytes = sum(array.nbytes for bag in bags.values() for array in (bag.features, *bag.records.values()))
        if 0 < size_bytes <= self._spare_bytes:
            self._kept[patient.id] = bags
            self._spare_bytes -= size_bytes
        return bags
