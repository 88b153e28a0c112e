"""From listings to patients with bags: reuse what is stored, make the rest, and account for every file."""

from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from raypath.errors import SourceError
from raypath.inputs.base import Failure, Order, Source, reason_for
from raypath.inputs.listing import FileListing, Listing, TableListing
from raypath.inputs.spread import Spread
from raypath.learning.patients import Patient
from raypath.storage import bags, files
from raypath.storage.bags import LazyBag, StoredBag

_LOOKUPS_AT_ONCE = 16


@dataclass(frozen=True)
class Entry:
    """A row of the ledger, with its bag unless it failed."""

    patient: str
    input: str
    source: str
    status: Literal["done", "excluded", "failed"]
    reason: str = ""
    instances: int = 0
    reused: bool = False
    bag: LazyBag | None = None


def gather(
    listings: Mapping[str, Listing], labels: Mapping[str, int], output: str, spread: Spread
) -> tuple[list[Entry], list[Patient]]:
    """Returns the ledger, and every patient of `labels` with the bags that they have."""
    ledger: list[Entry] = []
    for name, listing in listings.items():
        if isinstance(listing, TableListing):
            ledger += _table_entries(name, listing, labels)
        else:
            ledger += _file_entries(name, listing, output, spread)
    found: dict[str, dict[str, list[LazyBag]]] = {patient: {} for patient in labels}
    for entry in ledger:
        if entry.status == "done" and entry.bag is not None:
            found[entry.patient].setdefault(entry.input, []).append(entry.bag)
    return ledger, [Patient(patient, found[patient], label) for patient, label in labels.items()]


def look_up(listing: FileListing, output: str) -> list[StoredBag | Order | Failure]:
    """For each source, its stored bag, or the order that would make it, or why there can be neither."""
    recipe, shaping = listing.recipe, listing.recipe.shaping()

    def find(source: Source) -> StoredBag | Order | Failure:
        try:
            identity = files.key_of([files.identity(uri) for uri in recipe.files_of(source)], source.mpp)
        except (SourceError, OSError) as error:
            return Failure("", reason_for(error))
        folder = f"{output}/bags/{files.key_of(recipe.settings.kind, identity, shaping)}"
        return bags.open_bag(folder) or Order(source, identity, folder, output)

    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as lookups:
        return list(lookups.map(find, listing.sources))


def _table_entries(name: str, listing: TableListing, labels: Mapping[str, int]) -> Iterator[Entry]:
    for patient in labels:
        if rows := listing.rows.get(patient):
            yield Entry(patient, name, listing.uri, "done", instances=len(rows.bag.features), bag=rows)
        else:
            yield Entry(patient, name, listing.uri, "excluded", "no_values")


def _file_entries(name: str, listing: FileListing, output: str, spread: Spread) -> Iterator[Entry]:
    before = look_up(listing, output)
    orders = [found for found in before if isinstance(found, Order)]
    made = {outcome.folder: outcome for outcome in listing.recipe.make(name, orders, spread)}
    outcomes = [made[found.folder] if isinstance(found, Order) else found for found in before]
    widths = Counter(bag.manifest.width for bag in outcomes if isinstance(bag, StoredBag) and bag.manifest.instances)
    usual_width = max(widths, key=widths.__getitem__, default=0)
    for source, found, outcome in zip(listing.sources, before, outcomes, strict=True):
        where = source.patient, name, source.uri
        if isinstance(outcome, Failure):
            yield Entry(*where, "failed", outcome.reason)
        elif (manifest := outcome.manifest).instances and manifest.width != usual_width:
            reason = f"it has {manifest.width} features and most files have {usual_width}. Use one encoder for all."
            yield Entry(*where, "failed", reason)
        else:
            yield Entry(*where, manifest.status, manifest.reason, manifest.instances, found is outcome, outcome)
