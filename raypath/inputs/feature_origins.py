"""What a TRIDENT, CLAM or STAMP file says of its features: their encoder, and where on the slide each tile lies.

Features are of use without either, so whatever is missing or makes no sense is left out, and the reason is kept.
"""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypath.errors import RunError
from raypath.slides.opening import MAX_SIDE_PX, is_plausible
from raypath.storage import files
from raypath.study.input_settings import FeaturesInput

# In files that raypath exports, JSON of what the format has no place for.
OWN_ATTRIBUTE = "raypath"
# The oldest STAMP counted the pixels of a slide that it had resized so that 224 of them span 256 µm.
_OLD_STAMP_TILE_PX, _OLD_STAMP_TILE_UM = 224, 256
_MAX_TILES = 20_000_000


class _UnplacedError(Exception):
    """Why the tiles' places are not known."""


@dataclass(frozen=True)
class Header:
    """All but the features: `coords`, the attributes of the file and its datasets together, and the datasets' names."""

    coords: np.ndarray | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    datasets: tuple[str, ...] = ()

    def text(self, name: str) -> str:
        value = self.attributes.get(name)
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        return text if isinstance(text, str) and text != "None" else ""

    def numbers(self, name: str, count: int) -> np.ndarray | None:
        """An attribute that holds this many positive numbers, or one for all."""
        try:
            values = np.broadcast_to(np.asarray(self.attributes.get(name), float), count)
        except (TypeError, ValueError):
            return None
        return values if (np.isfinite(values) & (values > 0)).all() else None

    def number(self, name: str) -> float | None:
        values = self.numbers(name, 1)
        return None if values is None else float(values[0])

    @property
    def is_stamp(self) -> bool:
        return "feats" in self.datasets and ("extractor" in self.attributes or "augmented" in self.datasets)


@contextmanager
def open_hdf5(uri: str) -> Iterator[Any]:
    """An HDF5 file, of which only what is asked for is read."""
    import h5py

    with files.reading(uri) as file, h5py.File(file) as content:
        yield content


def read_header(content: Any, *datasets: Any) -> Header:
    """The header of an open HDF5 file, whose attributes may lie on the file, on `coords` or on other `datasets`."""
    coords = content.get("coords")
    holders = [holder for holder in (content, coords, *datasets) if holder is not None]
    attributes = {name: value for holder in holders for name, value in holder.attrs.items()}
    is_pairs = (getattr(coords, "shape", None) or ())[1:] == (2,) and coords.dtype.kind in "fiu"
    corners = coords[()] if is_pairs and len(coords) <= _MAX_TILES else None
    return Header(corners, _own_attributes(attributes) | attributes, tuple(content))


def patches_file(uri: str, settings: FeaturesInput) -> str | None:
    """The file in which CLAM or TRIDENT listed this slide's tiles, if it is there."""
    folder, name = posixpath.split(uri)
    slide, suffix = posixpath.splitext(name)
    if suffix.lower() == ".npy":
        return None
    patches = settings.patches or f"{posixpath.dirname(folder)}/patches"
    candidates = (f"{patches}/{slide}.h5", f"{patches}/{slide}_patches.h5")
    return next((candidate for candidate in candidates if candidate != uri and files.exists(candidate)), None)


def plain_encoder_name(name: str) -> str:
    """One spelling for names that differ only in case and punctuation. It can be part of a file's name."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")[:100]


def find_origin(
    header: Header, patches: str | None, rows: int, mpp: float | None, settings: FeaturesInput
) -> tuple[np.ndarray | None, dict[str, Any]]:
    """Each row's level-0 box, if that is determined, and the manifest's details.

    The details always have `encoder`, and `unplaced`, a reason, if there are no boxes. Where known they have `mpp`,
    `size_px`, `bounds_px`, `scanner`, `tile_um`, `tile_px` (the side that a tile was cut to) and `overlap_px`.
    """
    boxes, unplaced = None, None
    mpp = mpp if mpp is not None else header.number("raypath_mpp")
    try:
        header = _with_patches(header, patches)
        boxes = _boxes(header, rows, mpp, settings)
    except _UnplacedError as error:
        unplaced = str(error)
    mpp = mpp if mpp is not None and is_plausible(mpp) else None
    measured_um = float(np.sqrt(boxes[0, 2:].prod())) * mpp if boxes is not None and mpp else None
    tile_px = header.number("patch_size") or header.number("tile_size_px")
    known = {
        "mpp": mpp,
        "size_px": _size_px(header),
        "bounds_px": _bounds_px(header),
        "scanner": header.text("raypath_scanner") or None,
        "tile_um": _stated_tile_um(header) or measured_um,
        "tile_px": tile_px and round(tile_px),
        "overlap_px": header.number("overlap"),
        "unplaced": unplaced,
    }
    return boxes, {"encoder": _encoder(header)} | {name: value for name, value in known.items() if value is not None}


def _own_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {f"raypath_{name}": value for name, value in json.loads(attributes[OWN_ATTRIBUTE]).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _encoder(header: Header) -> str:
    # Before it had `code_hash`, STAMP ended the name with the hash of its own code, which changes with each release.
    return header.text("encoder") or re.sub(r"-[0-9a-f]{8}$", "", header.text("extractor"))


def _with_patches(header: Header, patches: str | None) -> Header:
    """Completes a header from the patches file, unless it needs none."""
    if patches is None or header.is_stamp or (header.coords is not None and _stated_tile_px(header) is not None):
        return header
    try:
        with open_hdf5(patches) as content:
            listed = read_header(content)
    except RunError:  # the storage's fault, so the positions must not be given up
        raise
    except (OSError, ValueError, RuntimeError) as error:
        raise _UnplacedError(f"{patches} cannot be read ({error}). Copy it again.") from error
    if listed.coords is None or (header.coords is not None and not _are_among(header.coords, listed.coords)):
        raise _UnplacedError(f"{patches} lists other tiles. Set `patches` to the folder that it was extracted from.")
    coords = listed.coords if header.coords is None else header.coords
    return Header(coords, {**listed.attributes, **header.attributes}, header.datasets)


def _are_among(points: np.ndarray, others: np.ndarray) -> bool:
    return bool(np.isin(points @ (1, 1j), others @ (1, 1j)).all())


def _boxes(header: Header, rows: int, mpp: float | None, settings: FeaturesInput) -> np.ndarray:
    if header.coords is None:
        raise _UnplacedError("it has no `coords` of (tiles, 2). Use the tool's .h5 files, or set `patches`.")
    if len(header.coords) != rows:
        raise _UnplacedError(f"it has {rows:,} rows of features and {len(header.coords):,} of `coords`. Extract again.")
    corners, side, unit_um = _tiles(header, header.coords.astype(float), settings)
    if unit_um:
        if mpp is None or not is_plausible(mpp):
            raise _UnplacedError("its `coords` are in µm. Give the slide's µm per pixel in the cohort's mpp column.")
        # The pixels of a slide need not be square, which only raypath's own files record.
        own_px = header.numbers("raypath_box_px", 2)
        px_per_unit = unit_um / mpp * (1 if own_px is None else own_px / np.sqrt(own_px.prod()))
        corners, side = corners * px_per_unit, side * px_per_unit
    boxes = np.rint(np.hstack([corners, np.broadcast_to(side, corners.shape)]))
    limit_px = _size_px(header) or MAX_SIDE_PX
    if not ((boxes[:, :2] >= 0) & (boxes[:, :2] < limit_px) & (boxes[:, 2:] >= 1) & (boxes[:, 2:] < MAX_SIDE_PX)).all():
        raise _UnplacedError("some of its `coords` lie outside the slide. Check their unit and the slide's mpp.")
    return boxes.astype(np.int64)


def _tiles(header: Header, corners: np.ndarray, settings: FeaturesInput) -> tuple[np.ndarray, Any, float | None]:
    """The tiles' corners and side in one unit, and that unit in µm, or None for level-0 pixels."""
    if tile_um := _stated_tile_um(header):
        return corners, tile_um, 1
    if (tile_px := _stated_tile_px(header)) is not None:
        return corners, tile_px, None
    unit = header.text("unit")
    if settings.tile_um and unit in ("", "um"):
        return corners, settings.tile_um, 1
    if settings.tile_level0_px and unit in ("", "px") and (unit or not header.is_stamp):
        return corners, settings.tile_level0_px, None
    if header.is_stamp and not unit and _has_old_stamp_stride(corners):
        return corners, _OLD_STAMP_TILE_PX, _OLD_STAMP_TILE_UM / _OLD_STAMP_TILE_PX
    raise _UnplacedError("it does not give its tiles' size. Set `patches`, `tile_level0_px` or `tile_um`.")


def _has_old_stamp_stride(corners: np.ndarray) -> bool:
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in corners.T])
    return bool(np.isfinite(corners).all() and not (corners % _OLD_STAMP_TILE_PX).any() and _OLD_STAMP_TILE_PX in steps)


def _stated_tile_um(header: Header) -> float | None:
    return header.number("tile_size_um") or (header.number("tile_size") if header.text("unit") == "um" else None)


def _stated_tile_px(header: Header) -> np.ndarray | None:
    """A tile's width and height on level 0."""
    for name in ("raypath_box_px", "patch_size_level0"):
        if (stated := header.numbers(name, 2)) is not None:
            return stated
    if (patch_px := header.numbers("patch_size", 2)) is None:
        return None
    if (downsample := header.numbers("downsample", 2)) is not None:
        return patch_px * downsample
    scanned, target = header.number("level0_magnification"), header.number("target_magnification")
    return patch_px * scanned // target if scanned and target else None


def _size_px(header: Header) -> list[int] | None:
    width_px, height_px = header.number("level0_width"), header.number("level0_height")
    size_px = np.array([width_px, height_px]) if width_px and height_px else header.numbers("raypath_size_px", 2)
    level_px, downsample = header.numbers("downsampled_level_dim", 2), header.numbers("downsample", 2)
    if size_px is None and level_px is not None and downsample is not None:
        size_px = level_px * downsample
    return None if size_px is None or size_px.max() > MAX_SIDE_PX else np.rint(size_px).astype(int).tolist()


def _bounds_px(header: Header) -> list[int] | None:
    bounds_px = header.attributes.get("raypath_bounds_px")
    is_box = isinstance(bounds_px, list) and len(bounds_px) == 4 and all(isinstance(side, int) for side in bounds_px)
    return bounds_px if is_box else None
