"""Bags: arrays of instances that remember where each came from.

A stored bag is a folder of parts with fixed names and a manifest. The manifest is written last and publishes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import numpy as np
from pydantic import BaseModel

from raypath.errors import RunError
from raypath.storage import files
from raypath.storage.files import Arrays

BAG_FORMAT = 1


@dataclass(frozen=True)
class Bag:
    """The instances of one input.

    Attributes:
        features: (instances, width).
        records: Arrays with a row per instance. `box` is a tile's level-0 x, y, width and height; `span` a passage's
            first and end character and `tokens` its length; `levels` a table row's hashed categories; `source` the
            position, among a patient's files, of the one that the instance came from.
    """

    features: np.ndarray
    records: Arrays = field(default_factory=dict)

    @property
    def shares(self) -> np.ndarray:
        """Each instance's weight in the bag's mean: by length for passages, otherwise equal."""
        sizes = self.records.get("tokens", np.ones(len(self.features))).astype(np.float32)
        return sizes / sizes.sum()

    def among(self, rows: np.ndarray) -> "Bag":
        """Only some instances, or all in another order."""
        return Bag(self.features[rows], {name: array[rows] for name, array in self.records.items()})


class LazyBag(Protocol):
    """A bag that is read when it is needed."""

    @property
    def key(self) -> str:
        """Changes whenever the content does."""

    def read(self) -> Bag: ...

    def read_text(self) -> str: ...


def join(bags: Sequence[Bag]) -> Bag:
    """The bags' instances in turn, with the records that all have."""
    shared = set.intersection(*(set(bag.records) for bag in bags))
    records = {name: np.concatenate([bag.records[name] for bag in bags]) for name in shared}
    return Bag(bags[0].features if len(bags) == 1 else np.concatenate([bag.features for bag in bags]), records)


def pool(bags: Sequence[Bag]) -> Bag:
    """Joins the bags of one patient's files."""
    joined = join(bags)
    joined.records["source"] = np.repeat(np.arange(len(bags)), [len(bag.features) for bag in bags])
    return joined


class Manifest(BaseModel):
    """What became of one source file. A failure has no manifest, so it is tried again."""

    format: int = BAG_FORMAT
    source: str
    status: Literal["done", "excluded"] = "done"
    reason: str = ""
    instances: int = 0
    width: int = 0
    parts: int = 0
    details: dict[str, Any] = {}


@dataclass(frozen=True)
class StoredBag:
    """A published bag."""

    folder: str
    manifest: Manifest

    @property
    def key(self) -> str:
        return self.folder.rpartition("/")[2]

    def read(self) -> Bag:
        """Reads every part. Tiles come back in coordinate order, top row first."""
        bag = join([part for part in map(self._read_part, range(self.manifest.parts)) if len(part.features)])
        return bag.among(np.lexsort(bag.records["box"][:, :2].T)) if "box" in bag.records else bag

    def read_text(self) -> str:
        """The text that a report's spans point into."""
        return files.read_bytes(text_uri(self.folder)).decode()

    def _read_part(self, part: int) -> Bag:
        found = read_part(self.folder, part)
        if found is None:
            raise RunError(
                f"{part_uri(self.folder, part)} is missing or damaged. Delete that folder and run again to "
                f"remake it from {self.manifest.source}."
            )
        return found[0]


def part_uri(folder: str, part: int) -> str:
    """Where a part lies."""
    return f"{folder}/part-{part:05d}.safetensors"


def text_uri(folder: str) -> str:
    """Where a report's masked text lies."""
    return f"{folder}/text.txt"


def write_part(folder: str, part: int, bag: Bag, counts: dict[str, int] | None = None) -> None:
    """Writes some of a bag's instances, with counts of what was left out on the way."""
    tallies = files.prefixed("count", {name: np.array(count) for name, count in (counts or {}).items()})
    files.write_arrays(part_uri(folder, part), {"features": bag.features, **bag.records, **tallies})


def read_part(folder: str, part: int) -> tuple[Bag, dict[str, int]] | None:
    """What `write_part` wrote, or None if it never finished."""
    arrays = files.read_arrays(part_uri(folder, part))
    if arrays is None:
        return None
    counts = {name: int(count) for name, count in files.unprefixed("count", arrays).items()}
    records = {name: array for name, array in arrays.items() if "/" not in name}
    return Bag(records.pop("features"), records), counts


def publish(folder: str, manifest: Manifest) -> StoredBag:
    """Makes a bag visible. Call it once every part is written."""
    files.write_json(f"{folder}/manifest.json", manifest.model_dump())
    return StoredBag(folder, manifest)


def publish_whole(folder: str, source: str, bag: Bag, details: dict[str, Any]) -> StoredBag:
    """Writes and publishes a bag of one part."""
    write_part(folder, 0, bag)
    instances, width = bag.features.shape
    return publish(folder, Manifest(source=source, instances=instances, width=width, parts=1, details=details))


def open_bag(folder: str) -> StoredBag | None:
    """The bag published in a folder, if there is one."""
    manifest = files.read_json(f"{folder}/manifest.json")
    if manifest is None:
        return None
    if manifest["format"] > BAG_FORMAT:
        raise RunError(f"{folder} was written by a newer raypath (bag format {manifest['format']}). Upgrade raypath.")
    return StoredBag(folder, Manifest(**manifest))
