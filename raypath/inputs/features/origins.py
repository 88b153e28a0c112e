"""Reads from a TRIDENT, CLAM or STAMP file which encoder made its features, and where on the slide each tile lies.

Features are of use without either, so whatever is missing or makes no sense is left out, and the reason is kept.
"""

import posixpath
import re
from typing import Any
from zipfile import BadZipFile

import numpy as np

from raypath.errors import RunError
from raypath.inputs.features.contents import open_hdf5, open_npz
from raypath.inputs.features.headers import COORDS_NAMES, Header, read_header
from raypath.slides.opening import MAX_SIDE_PX, is_plausible
from raypath.storage import files
from raypath.study.input_settings import FeaturesInput

# The oldest STAMP counted the pixels of a slide that it had resized so that 224 of them span a tile. STAMP now takes
# that for 256 µm. But in STAMP 1, which names itself in `extractor`, it was a setting, and files of 448 µm are public.
_OLD_STAMP_TILE_PX, _OLD_STAMP_TILE_UM = 224, 256
STAMP_1_EXTRACTOR = "STAMP-extract"


class _UnplacedError(Exception):
    """The tiles' positions cannot be determined. The message says why."""


def patches_file(uri: str, settings: FeaturesInput) -> str | None:
    """Returns the file in which CLAM, TRIDENT or hs2p listed this slide's tiles, or None if there is none."""
    folder, name = posixpath.split(uri)
    slide, suffix = posixpath.splitext(name)
    if suffix.lower() == ".npy":
        return None
    patches = settings.patches or f"{posixpath.dirname(folder)}/patches"
    tiles = settings.patches or f"{posixpath.dirname(folder)}/tiles"
    candidates = (f"{patches}/{slide}.h5", f"{patches}/{slide}_patches.h5", f"{tiles}/{slide}.coordinates.npz")
    for candidate in candidates:
        if candidate != uri and files.exists(candidate):
            return candidate
    return None


def plain_encoder_name(name: str) -> str:
    """Returns one spelling for names that differ only in case and punctuation. It is safe in a file's name."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")[:100]


def find_origin(
    header: Header, patches: str | None, rows: int, mpp: float | None, settings: FeaturesInput
) -> tuple[np.ndarray | None, dict[str, Any]]:
    """Returns each row's level-0 box, or None if the boxes cannot be determined, and the manifest's details.

    The details always have `encoder`, and `unplaced`, a reason, if there are no boxes. Where known they have `mpp`,
    `size_px`, `bounds_px`, `scanner`, `tile_um`, `tile_px` (the side that a tile was cut to) and `overlap_px`.
    """
    boxes, unplaced = None, None
    mpp = mpp if mpp is not None else header.number("raypath_mpp")
    try:
        header = _with_patches(header, patches, rows)
        boxes = _boxes(header, rows, mpp, settings)
    except _UnplacedError as error:
        unplaced = str(error)
    mpp = mpp if mpp is not None and is_plausible(mpp) else None
    measured_um = float(np.sqrt(boxes[0, 2:].prod())) * mpp if boxes is not None and mpp else None
    tile_px = header.number("patch_size") or header.number("tile_size_px")
    details = {
        "mpp": mpp,
        "size_px": _size_px(header),
        "bounds_px": _bounds_px(header),
        "scanner": header.text("raypath_scanner") or None,
        "tile_um": _stated_tile_um(header) or measured_um,
        "tile_px": round(tile_px) if tile_px else None,
        "overlap_px": header.number("overlap"),
        "unplaced": unplaced,
    }
    return boxes, {"encoder": _encoder_name(header)} | {
        name: value for name, value in details.items() if value is not None
    }


def _encoder_name(header: Header) -> str:
    """Returns the encoder's name as the file states it, or ""."""
    if exported := header.text("raypath_encoder"):
        return exported
    # Before it had `code_hash`, STAMP ended the name with the hash of its own code, which changes with each release.
    return header.text("encoder") or re.sub(r"-[0-9a-f]{8}$", "", header.text("extractor"))


def _with_patches(header: Header, patches: str | None, rows: int) -> Header:
    """Completes a header from the patches file, unless it needs none."""
    if patches is None or header.is_stamp or (header.coords is not None and _stated_tile_px(header) is not None):
        return header
    try:
        open_patches = open_npz if patches.endswith(".npz") else open_hdf5
        with open_patches(patches) as contents:
            listed = read_header(contents, "", rows)
    except RunError:  # the storage's fault, so the positions must not be given up
        raise
    except (OSError, ValueError, RuntimeError, BadZipFile) as error:
        raise _UnplacedError(f"{patches} cannot be read ({error}). Copy it again.") from error
    if listed.coords is None or (header.coords is not None and not _are_among(header.coords, listed.coords)):
        raise _UnplacedError(f"{patches} lists other tiles. Set `patches` to the folder that it was extracted from.")
    coords = listed.coords if header.coords is None else header.coords
    return Header(coords, {**listed.attributes, **header.attributes}, header.datasets)


def _are_among(points: np.ndarray, listed: np.ndarray) -> bool:
    """Returns whether every point is in `listed`. Each (x, y) is compared as one complex number."""
    return bool(np.isin(points @ (1, 1j), listed @ (1, 1j)).all())


def _boxes(header: Header, rows: int, mpp: float | None, settings: FeaturesInput) -> np.ndarray:
    """Returns the tiles' level-0 boxes as x, y, width, height. Raises _UnplacedError if they cannot be determined."""
    if header.coords is None:
        raise _UnplacedError(
            f"it has no `coords` of (tiles, 2), nor {', '.join(COORDS_NAMES[1:])}, or x and y. "
            "Use the tool's .h5 files, or set `patches`."
        )
    if len(header.coords) != rows:
        raise _UnplacedError(f"it has {rows:,} rows of features and {len(header.coords):,} of `coords`. Extract again.")
    corners, side, unit_um = _corners_side_and_unit(header, header.coords.astype(float), settings)
    if unit_um:
        if mpp is None or not is_plausible(mpp):
            raise _UnplacedError(
                "its `coords` are not in pixels of the slide. Give the slide's µm per pixel in the cohort's mpp column."
            )
        # The pixels of a slide need not be square, which only raypath's own files record.
        box_px = header.numbers("raypath_box_px", 2)
        px_per_unit = unit_um / mpp * (1 if box_px is None else box_px / np.sqrt(box_px.prod()))
        corners, side = corners * px_per_unit, side * px_per_unit
    boxes = np.rint(np.hstack([corners, np.broadcast_to(side, corners.shape)]))
    limit_px = _size_px(header) or MAX_SIDE_PX
    if not ((boxes[:, :2] >= 0) & (boxes[:, :2] < limit_px) & (boxes[:, 2:] >= 1) & (boxes[:, 2:] < MAX_SIDE_PX)).all():
        raise _UnplacedError("some of its `coords` lie outside the slide. Check their unit and the slide's mpp.")
    return boxes.astype(np.int64)


def _corners_side_and_unit(
    header: Header, corners: np.ndarray, settings: FeaturesInput
) -> tuple[np.ndarray, Any, float | None]:
    """Returns the tiles' corners and side in one unit, and that unit in µm, or None for level-0 pixels."""
    if tile_um := _stated_tile_um(header):
        return corners, tile_um, 1
    if (tile_px := _stated_tile_px(header)) is not None:
        return corners, tile_px, None
    unit = header.text("unit")
    if header.is_stamp and not unit and _has_old_stamp_stride(corners):
        if not settings.tile_um and header.text("extractor").startswith(STAMP_1_EXTRACTOR):
            raise _UnplacedError(
                "STAMP 1 did not record its tiles' size. Set `tile_um` to the `microns` that it was run with "
                f"({_OLD_STAMP_TILE_UM} by default), and give the slide's µm per pixel in the cohort's mpp column."
            )
        return corners, _OLD_STAMP_TILE_PX, (settings.tile_um or _OLD_STAMP_TILE_UM) / _OLD_STAMP_TILE_PX
    if settings.tile_um and unit in ("", "um"):
        return corners, settings.tile_um, 1
    if settings.tile_level0_px and unit in ("", "px") and (unit or not header.is_stamp):
        return corners, settings.tile_level0_px, None
    raise _UnplacedError("it does not give its tiles' size. Set `patches`, `tile_level0_px` or `tile_um`.")


def _has_old_stamp_stride(corners: np.ndarray) -> bool:
    """Returns whether the corners lie on the oldest STAMP's grid of 224 px."""
    steps = np.concatenate([np.diff(np.unique(axis)) for axis in corners.T])
    return bool(np.isfinite(corners).all() and not (corners % _OLD_STAMP_TILE_PX).any() and _OLD_STAMP_TILE_PX in steps)


def _stated_tile_um(header: Header) -> float | None:
    return header.number("tile_size_um") or (header.number("tile_size") if header.text("unit") == "um" else None)


def _stated_tile_px(header: Header) -> np.ndarray | None:
    """Returns a tile's width and height on level 0, or None if the header does not give them."""
    for name in ("raypath_box_px", "patch_size_level0"):
        if (stated := header.numbers(name, 2)) is not None:
            return stated
    if (patch_px := header.numbers("patch_size", 2)) is None:
        return None
    if (downsample := header.numbers("downsample", 2)) is not None:
        return patch_px * downsample * (header.number("custom_downsample") or 1)
    scanned, target = header.number("level0_magnification"), header.number("target_magnification")
    return patch_px * scanned // target if scanned and target else None


def _size_px(header: Header) -> list[int] | None:
    """Returns the slide's level-0 width and height, or None if the header gives no plausible size."""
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
