"""`kind: cells`. Folders of ready cell images are packed into the same large files as cells cut from scans."""

import io
import math
import posixpath
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from raypath.errors import SourceError
from raypath.inputs.base import BagRequest, Failure, FileRecipe, Source, fails_alone, whole_groups
from raypath.inputs.executor import Executor
from raypath.inputs.pairs import paired_paths
from raypath.inputs.summary import Workload
from raypath.storage import bags, cells, files
from raypath.storage.bags import Bag, Manifest, StoredBag
from raypath.study.input_settings import CellsInput
from raypath.tables.table import Table
from raypath.wording import series

PACKING_VERSION = 1
MAX_SIDE_PX = 1024
MAX_CHANNELS = 16
_MAX_FILE_BYTES = 64 * 2**20
_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_IMAGES_PER_CORE_SECOND = 300
_MAX_CLIPPED_SHARE = 0.25


@dataclass(frozen=True)
class _File:
    """The cells to pack into one file. Each cell is the URIs of its images, one for each modality."""

    folder: str
    number: int
    layout: cells.Layout
    images: list[tuple[str, ...]]


@dataclass(frozen=True)
class _Planned:
    """A bag request, with its cells divided among files."""

    request: BagRequest
    files: list[_File]


@dataclass(frozen=True)
class _Part:
    """The index of the cells in one packed file."""

    folder: str
    number: int
    cells: Bag


class CellsRecipe(FileRecipe, frozen=True):
    """Turns folders of images into bags of cells, in the order of the images' names."""

    settings: CellsInput

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        columns = list(self.settings.file_columns.values())
        pairs = paired_paths(table, *columns) if len(columns) == 2 else [(uri, "") for uri in table.paths(*columns)]
        return [
            Source(patient, uri, fluorescence=fluorescence_uri) if uri else None
            for patient, (uri, fluorescence_uri) in zip(patients, pairs, strict=True)
        ]

    def files_of(self, source: Source) -> list[str]:
        return [uri for cell in _paired_images(source) for uri in cell] or [source.uri]

    def identities(self, source: Source) -> list[tuple[str, int, str]]:
        listed = ChainMap(*[files.identities_below(folder) for folder in source.uris if files.is_remote(folder)])
        return [listed.get(uri) or files.identity(uri) for uri in self.files_of(source)]

    def cache_key(self) -> list:
        return [PACKING_VERSION, self.settings.modalities, self.settings.patch, self.settings.max_value]

    def layout(self, manifest: Manifest) -> str:
        return str(cells.Layout.of(manifest))

    def inspect(self, source: Source) -> Workload:
        if not (images := _paired_images(source)):
            return Workload()
        layout = self._layout(images[0])
        seconds = len(images) * len(source.uris) / _IMAGES_PER_CORE_SECOND
        return Workload(cells=len(images), core_seconds=seconds, disk_bytes=len(images) * math.prod(layout.shape))

    def make(self, name: str, requests: Sequence[BagRequest], executor: Executor) -> Iterator[StoredBag | Failure]:
        plans: dict[str, _Planned] = {}
        for plan in executor.map(f"{name}: listing cells", requests, self._plan):
            if isinstance(plan, Failure):
                yield plan
            elif plan.files:
                plans[plan.request.folder] = plan
            else:
                reason = "no_cells: the folder has no PNG, JPEG or TIFF file"
                yield bags.publish(
                    plan.request.folder, Manifest(source=plan.request.source.uri, status="excluded", reason=reason)
                )
        to_pack = [file for plan in plans.values() for file in plan.files]
        parts = executor.map(f"{name}: packing cells", to_pack, self._pack)
        for group in whole_groups(parts, Counter(file.folder for file in to_pack)):
            yield group if isinstance(group, Failure) else _publish(plans[group[0].folder], group)

    def describe(self, manifests: Sequence[Manifest]) -> str:
        return f"ready {series(self.settings.modalities)} images of cells."

    @fails_alone
    def _plan(self, request: BagRequest) -> _Planned:
        """Lists a source's images and divides them among files."""
        if not (images := _paired_images(request.source)):
            return _Planned(request, [])
        layout = self._layout(images[0])
        planned_files = [
            _File(request.folder, number, layout, images[first : first + cells.CELLS_PER_FILE])
            for number, first in enumerate(range(0, len(images), cells.CELLS_PER_FILE))
        ]
        return _Planned(request, planned_files)

    @fails_alone
    def _pack(self, file: _File) -> _Part:
        """Writes one file of cells, unless an earlier run already did."""
        folder = cells.pixels_folder(file.folder, posixpath.basename(file.folder))
        if stored := bags.read_part(folder, file.number):
            return _Part(file.folder, file.number, stored[0])
        batches: Iterator[tuple[np.ndarray, files.Arrays]] = (
            (self._read_cell(uris, file.layout)[None], {}) for uris in file.images
        )
        return _Part(file.folder, file.number, cells.write_cells(folder, file.number, len(file.images), batches))

    def _layout(self, uris: tuple[str, ...]) -> cells.Layout:
        """Returns the size and channels of one cell's images, which all the other cells must have too."""
        images = {name: self._read_image(uri, name) for name, uri in zip(self.settings.modalities, uris, strict=True)}
        channels = {str(name): [f"channel {n + 1}" for n in range(image.shape[2])] for name, image in images.items()}
        return cells.Layout(max(map(len, images.values())), channels)

    def _read_cell(self, uris: tuple[str, ...], layout: cells.Layout) -> np.ndarray:
        """Reads one cell, with the channels of all its modalities stacked."""
        images = []
        for uri, (modality, channels) in zip(uris, layout.channels.items(), strict=True):
            image = self._read_image(uri, modality)
            if image.shape != (layout.side_px, layout.side_px, len(channels)):
                raise SourceError(
                    f"{uri} is {len(image)} px with {image.shape[2]} channels, among {layout}. "
                    "Set `patch` to resize all cells, and save all with the same channels."
                )
            images.append(image)
        return np.concatenate(images, axis=2)

    def _read_image(self, uri: str, modality: str) -> np.ndarray:
        """Reads one image as uint8 (side, side, channels), resized to `patch` if that is set."""
        pixels = _decode(uri)
        if modality == "brightfield" and pixels.shape[2] in (2, 4):  # in fluorescence, "alpha" is a channel
            pixels = pixels[..., :-1] if np.ptp(pixels[..., -1]) == 0 else pixels
        if modality == "brightfield" and pixels.shape[2] not in (1, 3):
            raise SourceError(
                f"{uri} has {pixels.shape[2]} channels that vary, so it is not brightfield. Name its column as "
                "`fluorescence`, or save it without transparency."
            )
        if pixels.dtype != np.uint8:
            if not self.settings.max_value or np.mean(pixels > self.settings.max_value) > _MAX_CLIPPED_SHARE:
                raise SourceError(
                    f"{uri} holds {pixels.dtype} up to {np.nanmax(pixels):g}. Set `max_value` to the brightest "
                    "value of any cell, such as 4095 for 12 bits."
                )
            pixels = np.rint(np.nan_to_num(pixels * (255 / self.settings.max_value)).clip(0, 255)).astype(np.uint8)
        side_px = self.settings.patch or len(pixels)
        if side_px == len(pixels):
            return pixels
        method = cv2.INTER_AREA if side_px < len(pixels) else cv2.INTER_LINEAR
        return np.dstack(
            [cv2.resize(channel, (side_px, side_px), interpolation=method) for channel in np.moveaxis(pixels, 2, 0)]
        )


def _decode(uri: str) -> np.ndarray:
    """Decodes a cell's image file as (side, side, channels), in the file's data type."""
    content = files.read_bytes(uri)
    try:
        if uri.lower().endswith((".tif", ".tiff")):
            with tifffile.TiffFile(io.BytesIO(content)) as tiff:
                _require_one_cell(uri, tiff.pages.first.imagelength, tiff.pages.first.imagewidth, len(tiff.pages))
                if set(tiff.series[0].axes) & set("ZT") or tiff.pages.first.photometric == tifffile.PHOTOMETRIC.PALETTE:
                    raise SourceError(f"{uri} is a stack, or has a palette. Save one plane with its own values.")
                pixels = np.atleast_3d(tiff.asarray(slice(None)))
        else:
            _require_one_cell(uri, *Image.open(io.BytesIO(content)).size)
            pixels = np.atleast_3d(imagecodecs.imread(content, ["png", "jpeg8"]))
    except (OSError, ValueError, RuntimeError, Image.DecompressionBombError):
        raise SourceError(f"{uri} cannot be read as PNG, JPEG or TIFF. Copy it again, or remove it.") from None
    if pixels.ndim == 3 and len(pixels) <= MAX_CHANNELS < pixels.shape[2]:  # a TIFF that stores its channels apart
        pixels = np.moveaxis(pixels, 0, 2)
    _require_one_cell(uri, *pixels.shape)
    return pixels


def _require_one_cell(uri: str, *shape: int) -> None:
    """Raises SourceError unless (height, width) or (height, width, channels) is the shape of one cell."""
    if len(shape) > 3 or shape[0] > MAX_SIDE_PX or shape[0] != shape[1] or max(shape[2:], default=1) > MAX_CHANNELS:
        raise SourceError(
            f"{uri} has the shape {shape}. A cell must be one square plane of at most {MAX_SIDE_PX} px and "
            f"{MAX_CHANNELS} channels."
        )


def _paired_images(source: Source) -> list[tuple[str, ...]]:
    """Returns each cell's image in every folder of a source. Names are matched without suffix and letter case."""
    folders = [_images_by_name(folder) for folder in source.uris]
    if unpaired := sorted(set(folders[0]) ^ set(folders[-1])):
        raise SourceError(
            f"{len(unpaired):,} images have no partner of the same name in {' and '.join(source.uris)}, starting with "
            f"{(folders[0] | folders[-1])[unpaired[0]]}. Add their partners, or remove them."
        )
    return [tuple(folder[name] for folder in folders) for name in sorted(folders[0])]


def _images_by_name(folder: str) -> dict[str, str]:
    """Returns the URI of each image below a folder, by its lower-case relative path without the suffix."""
    with files.storage_errors(folder):
        is_folder = files.filesystem(folder).isdir(folder)
    if not is_folder:
        raise SourceError(f"{folder} is not a folder. Correct the path; a relative one starts at the cohort's folder.")
    uris: dict[str, str] = {}
    for path, size_bytes in files.sizes_below(folder).items():
        name, suffix = posixpath.splitext(path.lower())
        uri = f"{folder}/{path}"
        is_hidden = "/." in f"/{path}"
        if suffix not in _SUFFIXES or is_hidden:
            continue
        if (size_bytes or 0) > _MAX_FILE_BYTES:
            raise SourceError(f"{uri} is over {_MAX_FILE_BYTES >> 20} MB, too large for one cell. Move it elsewhere.")
        if uris.setdefault(name, uri) != uri:
            raise SourceError(f"{uris[name]} and {uri} have one name. Remove or rename one.")
    return uris


def _publish(plan: _Planned, parts: list[_Part]) -> StoredBag:
    """Publishes a bag whose files are all packed, with the list of its images' names."""
    request = plan.request
    index = bags.join([part.cells for part in parts])
    key = posixpath.basename(request.folder)
    names = (cell[0].removeprefix(f"{request.source.uri}/") for file in plan.files for cell in file.images)
    files.write_bytes(bags.text_uri(request.folder), "\n".join(names).encode())
    return cells.publish_cells(request.folder, request.source.uri, index, plan.files[0].layout, key, len(parts), {})
