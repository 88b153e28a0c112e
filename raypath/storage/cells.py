"""Cell images: large `.npy` files of uint8 (cells, side, side, channels), and a bag that indexes them.

Every cell takes the same number of bytes, so any one is a single seek or range request away. The bag's features are
each cell's mean colour, and its records `file` and `row` say where the pixels are.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from raypath.errors import RunError
from raypath.storage import bags, files
from raypath.storage.bags import Bag, Manifest, StoredBag

CELLS_PER_FILE = 1024
_HEADER_BYTES = 128  # what .npy pads any such shape to


@dataclass(frozen=True)
class Layout:
    """What every cell of an input looks like: its side, and each modality's channels in their stored order."""

    side_px: int
    channels: Mapping[str, Sequence[str]]

    @classmethod
    def of(cls, manifest: Manifest) -> "Layout":
        return cls(manifest.details["side_px"], manifest.details["channels"])

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.side_px, self.side_px, sum(map(len, self.channels.values()))

    def slice_of(self, modalities: Sequence[str]) -> slice:
        """The channels of some neighbouring modalities."""
        owners = [name for name, own in self.channels.items() for _ in own]
        return slice(owners.index(modalities[0]), len(owners) - owners[::-1].index(modalities[-1]))

    def __str__(self) -> str:
        modalities = " and ".join(f"{name} ({', '.join(own)})" for name, own in self.channels.items())
        return f"{self.side_px} px cells in {modalities}"


def pixels_folder(bag_folder: str, key: str) -> str:
    """Pixels lie beside bags, so that bags that differ only in their filters share them."""
    return f"{bag_folder.rpartition('/')[0]}/pixels-{key}"


def pixels_uris(bag: StoredBag) -> list[str]:
    """The files that a bag's `file` records count."""
    folder = pixels_folder(bag.folder, bag.manifest.details["pixels"])
    return [pixels_uri(folder, number) for number in range(bag.manifest.details["files"])]


def pixels_uri(folder: str, number: int) -> str:
    """Where one file of pixels lies."""
    return f"{folder}/cells-{number:05d}.npy"


def write_cells(folder: str, number: int, count: int, batches: Iterable[tuple[np.ndarray, files.Arrays]]) -> Bag:
    """Streams `count` cells into a file, and then writes the part that indexes them and shows that it is whole."""
    parts: list[files.Arrays] = []
    with files.writing(pixels_uri(folder, number)) as file:
        for pixels, records in batches:
            if not parts:
                header = {"descr": "|u1", "fortran_order": False, "shape": (count, *pixels.shape[1:])}
                np.lib.format.write_array_header_1_0(file, header)
            file.write(np.ascontiguousarray(pixels).data.cast("B"))
            totals = pixels.sum(1, dtype=np.uint32).sum(1)
            parts.append(records | {"features": (totals / pixels[0, ..., 0].size).astype(np.float32)})
    joined = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    where = {"file": np.full(count, number, np.int32), "row": np.arange(count, dtype=np.int32)}
    bags.write_part(folder, number, bag := Bag(joined.pop("features"), joined | where))
    return bag


def read_cells(uris: Sequence[str], rows: Sequence[int], shape: tuple[int, ...]) -> np.ndarray:
    """Cells of one shape, each from its own file and row. From S3 they are all asked for at once."""
    pixels = np.empty((len(rows), *shape), np.uint8)
    starts = _HEADER_BYTES + pixels[0].nbytes * np.array(rows, np.int64)
    found = files.filesystem(uris[0]).cat_ranges(list(uris), starts.tolist(), (starts + pixels[0].nbytes).tolist())
    for cell, uri, content in zip(pixels, uris, found, strict=True):
        if isinstance(content, Exception) or len(content) != cell.nbytes:
            cause = content if isinstance(content, Exception) else "it is cut short"
            raise RunError(
                f"{uri} cannot be read ({cause}). Run again. If it is lost, first delete its folder and the bag "
                f"beside it whose manifest.json holds {uri.rsplit('/', 2)[1].removeprefix('pixels-')}."
            )
        cell[:] = np.frombuffer(content, np.uint8).reshape(shape)
    return pixels


def publish_cells(
    folder: str, source: str, kept: Bag, layout: Layout, key: str, file_count: int, details: dict[str, Any]
) -> StoredBag:
    """Publishes the bag that indexes some of the cells in `pixels_folder(folder, key)`."""
    where = {"side_px": layout.side_px, "channels": dict(layout.channels), "pixels": key, "files": file_count}
    return bags.publish_whole(folder, source, kept, where | details)
