"""From listings to patients with bags: reuse what is stored, make the rest, and account for every file."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from raypath.errors import RunError, SourceError, StorageError, reason_for
from raypath.inputs.base import BagRequest, Failure, FileRecipe, LookedUp, Maker, Source
from raypath.inputs.executor import Executor
from raypath.inputs.listing import FileListing, Listing, TableListing
from raypath.inputs.source_identities import SourceIdentities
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
    listings: Mapping[str, Listing], patients: Collection[str], store: str, executor: Executor
) -> tuple[list[Entry], dict[str, dict[str, list[LazyBag]]]]:
    """Returns the ledger, and the bags that each patient has by input. Bags and caches lie under `store`."""
    of_files = {name: listing for name, listing in listings.items() if isinstance(listing, FileListing)}
    before = {name: look_up(listing, store, writes=True) for name, listing in of_files.items()}
    made = _make({name: (own.recipe, _requests(before[name])) for name, own in of_files.items()}, executor)
    ledger: list[Entry] = []
    for name, listing in listings.items():
        if isinstance(listing, TableListing):
            ledger += _table_entries(name, listing, patients)
        else:
            ledger += _file_entries(name, listing, before[name], made)
    found: dict[str, dict[str, list[LazyBag]]] = {patient: {} for patient in patients}
    for entry in ledger:
        if entry.status == "done" and entry.bag is not None:
            found[entry.patient].setdefault(entry.input, []).append(entry.bag)
    return ledger, found


def look_up(listing: FileListing, store: str, *, writes: bool = False) -> list[LookedUp]:
    """For each source, its stored bag, or the order that would make it, or why there can be neither.

    With `writes`, the store remembers what was read of local files to identify them.
    """
    identities = SourceIdentities(store, writes=writes)
    recipe, cache_key = listing.recipe, listing.recipe.cache_key()

    def find(source: Source) -> LookedUp:
        try:
            identity = identities.of(source, recipe.identities(source))
            folder = f"{store}/bags/{files.key_of(recipe.settings.kind, identity, cache_key)}"
            stored = bags.open_bag(folder)
            return stored if stored and recipe.accepts(stored.manifest) else BagRequest(source, identity, folder, store)
        except StorageError:
            raise
        except (SourceError, OSError) as error:
            return Failure("", reason_for(error))

    with ThreadPoolExecutor(_LOOKUPS_AT_ONCE) as lookups:
        return list(lookups.map(find, listing.sources))


def _table_entries(name: str, listing: TableListing, patients: Collection[str]) -> Iterator[Entry]:
    for patient in patients:
        if rows := listing.rows.get(patient):
            yield Entry(patient, name, listing.uri, "done", instances=len(rows.bag.features), bag=rows)
        else:
            yield Entry(patient, name, listing.uri, "excluded", "no_values")


def _requests(looked_up: Sequence[LookedUp]) -> list[BagRequest]:
    """One order for each bag. Patients whose cells hold the same text share theirs."""
    return list({found.folder: found for found in looked_up if isinstance(found, BagRequest)}.values())


def _make(
    lacking: Mapping[str, tuple[FileRecipe, list[BagRequest]]], executor: Executor
) -> dict[str, StoredBag | Failure]:
    """What became of each request, by its folder."""
    by_class: dict[type[FileRecipe], dict[str, tuple[FileRecipe, list[BagRequest]]]] = defaultdict(dict)
    for name, (recipe, requests) in lacking.items():
        if requests:
            by_class[type(recipe)][name] = recipe, requests
    joint_makers: dict[str, Maker] = {}
    for recipe_class, inputs in by_class.items():
        joint_makers |= recipe_class.joint_makers(inputs)
    made: dict[str, StoredBag | Failure] = {}
    for name, (recipe, all_requests) in lacking.items():
        if not (requests := [request for request in all_requests if request.folder not in made]):
            continue
        try:
            outcomes = joint_makers[name](executor) if name in joint_makers else recipe.make(name, requests, executor)
            for outcome in outcomes:
                made[outcome.folder] = outcome
        except RunError as error:
            unfinished = [request.source.uri for request in requests if request.folder not in made]
            raise RunError(
                f"{error}\n{len(unfinished)} files are unfinished, starting with {', '.join(unfinished[:5])}"
            ) from error
    return made


def _file_entries(
    name: str,
    listing: FileListing,
    before: Sequence[LookedUp],
    made: Mapping[str, StoredBag | Failure],
) -> Iterator[Entry]:
    outcomes = [made[found.folder] if isinstance(found, BagRequest) else found for found in before]
    layout = listing.recipe.layout
    layouts = Counter(layout(bag.manifest) for bag in outcomes if isinstance(bag, StoredBag) and bag.manifest.instances)
    usual = listing.layout or max(layouts, key=layouts.__getitem__, default="")
    others = "the model's training files had" if listing.layout else "most files have"
    for source, found, outcome in zip(listing.sources, before, outcomes, strict=True):
        where = source.patient, name, source.uri
        if isinstance(outcome, Failure):
            yield Entry(*where, "failed", outcome.reason)
        elif (manifest := outcome.manifest).instances and layout(manifest) != usual:
            reason = f"it has {layout(manifest)} and {others} {usual}. Make all of them in one way."
            yield Entry(*where, "failed", reason)
        else:
            yield Entry(*where, manifest.status, manifest.reason, manifest.instances, found is outcome, outcome)
