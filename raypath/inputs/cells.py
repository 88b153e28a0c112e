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
MAX_SIDE_PX, MAX_CHANNELS, _MAX_FILE_BYTES = 1024, 16, 64 * 2**20
_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_IMAGES_PER_CORE_SECOND = 300
_MAX_CLIPPED_SHARE = 0.25


@dataclass(frozen=True)
class _File:
    """Cells to pack into one file, each as its image in every modality."""

    folder: str
    number: int
    layout: cells.Layout
    images: list[tuple[str, ...]]


@dataclass(frozen=True)
class _Planned:
    request: BagRequest
    files: list[_File]


@dataclass(frozen=True)
class _Part:
    folder: str
    number: int
    cells: Bag


class CellsRecipe(FileRecipe, frozen=True):
    """Folders of images to bags of cells, in the order of their names."""

    settings: CellsInput

    def sources(self, table: Table, patients: Sequence[str]) -> list[Source | None]:
        columns = list(self.settings.file_columns.values())
        pairs = paired_paths(table, *columns) if len(columns) == 2 else [(uri, "") for uri in table.paths(*columns)]
        return [
            Source(patient, uri, fluorescence=other) if uri else None
            for patient, (uri, other) in zip(patients, pairs, strict=True)
        ]

    def files_of(self, source: Source) -> list[str]:
        return [uri for cell in _paired_images(source) for uri in cell] or [source.uri]

    def identities(self, source: Source) -> list[tuple[str, int, str]]:
        listed = ChainMap(*map(files.identities_below, filter(files.is_remote, source.uris)))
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
        if not (images := _paired_images(request.source)):
            return _Planned(request, [])
        layout, size = self._layout(images[0]), cells.CELLS_PER_FILE
        count = math.ceil(len(images) / size)
        return _Planned(
            request, [_File(request.folder, n, layout, images[n * size : (n + 1) * size]) for n in range(count)]
        )

    @fails_alone
    def _pack(self, file: _File) -> _Part:
        folder = cells.pixels_folder(file.folder, posixpath.basename(file.folder))
        if stored := bags.read_part(folder, file.number):
            return _Part(file.folder, file.number, stored[0])
        batches: Iterator[tuple[np.ndarray, files.Arrays]] = (
            (self._cell(uris, file.layout)[None], {}) for uris in file.images
        )
        return _Part(file.folder, file.number, cells.write_cells(folder, file.number, len(file.images), batches))

    def _layout(self, uris: tuple[str, ...]) -> cells.Layout:
        images = {name: self._image(uri, name) for name, uri in zip(self.settings.modalities, uris, strict=True)}
        channels = {str(name): [f"channel {n + 1}" for n in range(image.shape[2])] for name, image in images.items()}
        return cells.Layout(max(map(len, images.values())), channels)

    def _cell(self, uris: tuple[str, ...], layout: cells.Layout) -> np.ndarray:
        images = []
        for uri, (modality, channels) in zip(uris, layout.channels.items(), strict=True):
            image = self._image(uri, modality)
            if image.shape != (layout.side_px, layout.side_px, len(channels)):
                raise SourceError(
                    f"{uri} is {len(image)} px with {image.shape[2]} channels, among {layout}. "
                    "Set `patch` to resize all cells, and save all with the same channels."
                )
            images.append(image)
        return np.concatenate(images, axis=2)

    def _image(self, uri: str, modality: str) -> np.ndarray:
        """One image as uint8 (side, side, channels)."""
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
        if (side_px := self.settings.patch or len(pixels)) == len(pixels):
            return pixels
        method = cv2.INTER_AREA if side_px < len(pixels) else cv2.INTER_LINEAR
        return np.dstack(
            [cv2.resize(own, (side_px, side_px), interpolation=method) for own in np.moveaxis(pixels, 2, 0)]
        )


def _decode(uri: str) -> np.ndarray:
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
    if len(shape) > 3 or not MAX_SIDE_PX >= shape[0] == shape[1] or max(shape[2:], default=1) > MAX_CHANNELS:
        raise SourceError(
            f"{uri} has the shape {shape}. A cell must be one square plane of at most {MAX_SIDE_PX} px and "
            f"{MAX_CHANNELS} channels."
        )


def _paired_images(source: Source) -> list[tuple[str, ...]]:
    """Each cell's image in every folder. Names are matched without their suffix and letter case."""
    folders = [_images_by_name(folder) for folder in source.uris]
    if lone := sorted(set(folders[0]) ^ set(folders[-1])):
        raise SourceError(
            f"{len(lone):,} images have no partner of the same name in {' and '.join(source.uris)}, starting with "
            f"{(folders[0] | folders[-1])[lone[0]]}. Add their partners, or remove them."
        )
    return [tuple(folder[name] for folder in folders) for name in sorted(folders[0])]


def _images_by_name(folder: str) -> dict[str, str]:
    with files.storage_errors(folder):
        is_folder = files.filesystem(folder).isdir(folder)
    if not is_folder:
        raise SourceError(f"{folder} is not a folder. Correct the path; a relative one starts at the cohort's folder.")
    found: dict[str, str] = {}
    for path, size_bytes in files.sizes_below(folder).items():
        (name, suffix), uri = posixpath.splitext(path.lower()), f"{folder}/{path}"
        if suffix not in _SUFFIXES or "/." in f"/{path}":
            continue
        if (size_bytes or 0) > _MAX_FILE_BYTES:
            raise SourceError(f"{uri} is over {_MAX_FILE_BYTES >> 20} MB, too large for one cell. Move it elsewhere.")
        if found.setdefault(name, uri) != uri:
            raise SourceError(f"{found[name]} and {uri} have one name. Remove or rename one.")
    return found


def _publish(plan: _Planned, parts: list[_Part]) -> StoredBag:
    request, index = plan.request, bags.join([part.cells for part in parts])
    key = posixpath.basename(request.folder)
    names = (cell[0].removeprefix(f"{request.source.uri}/") for file in plan.files for cell in file.images)
    files.write_bytes(bags.text_uri(request.folder), "\n".join(names).encode())
    return cells.publish_cells(request.folder, request.source.uri, index, plan.files[0].layout, key, len(parts), {})
