"""Patients who share identical content. One could be trained on and the other tested, so they stay together."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from scipy.cluster.hierarchy import DisjointSet

from raypath.experiment.plan import Plan
from raypath.inputs.gathering import Entry
from raypath.storage.bags import StoredBag


@dataclass(frozen=True)
class Duplicates:
    """Patients, in order and with their labels, and the entries of the ledger that join them."""

    labels: dict[str, str]
    entries: list[Entry]

    @property
    def conflicts(self) -> bool:
        return len(set(self.labels.values())) > 1


def find_duplicates(plan: Plan, ledger: Sequence[Entry]) -> list[Duplicates]:
    """Every group of patients that a chain of identical files, pixels or declared rows joins."""
    by_digest = defaultdict(list)
    for entry in ledger:
        if entry.status == "done" and (digest := _digest(plan, entry)):
            by_digest[digest].append(entry)
    shared = [entries for entries in by_digest.values() if len({entry.patient for entry in entries}) > 1]
    joined = DisjointSet(entry.patient for entries in shared for entry in entries)
    for first, *others in shared:
        for other in others:
            joined.merge(first.patient, other.patient)
    groups = defaultdict(list)
    for entry in sorted((entry for entries in shared for entry in entries), key=lambda entry: entry.patient):
        groups[joined[entry.patient]].append(entry)
    classes, labels = plan.cohort.classes, plan.cohort.labels
    return [
        Duplicates({entry.patient: classes[labels[entry.patient]] for entry in own}, own) for own in groups.values()
    ]


def group_ids_of(duplicates: Sequence[Duplicates]) -> dict[str, str]:
    """For each patient in a group, the group's first."""
    return {patient: min(group.labels) for group in duplicates for patient in group.labels}


def duplicate_rows(duplicates: Sequence[Duplicates]) -> list[Mapping[str, object]]:
    """The rows of `duplicates.csv`."""
    return [
        {"group": number, "patient": entry.patient, "label": group.labels[entry.patient]}
        | {"labels_conflict": group.conflicts, "input": entry.input, "source": entry.source}
        for number, group in enumerate(duplicates, 1)
        for entry in group.entries
    ]


def _digest(plan: Plan, entry: Entry) -> str:
    if isinstance(entry.bag, StoredBag):
        return entry.bag.manifest.digest
    return plan.listings[entry.input].digests.get(entry.patient, "")
