"""Chooses, at low resolution, the tiles worth reading, and groups them into blocks of neighbours."""

import io
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from raypath.errors import RunError, SourceError
from raypath.slides.coordinates import Size, fit_within, picture_corners
from raypath.slides.drawn_regions import is_drawing, read_regions
from raypath.slides.filters import h_and_e
from raypath.slides.filters.close_ups import CloseUps
from raypath.slides.filters.morphology import disc, fill_holes
from raypath.slides.filters.pen import find_pen
from raypath.slides.filters.tissue import estimate_glass, find_black_filler, find_tissue
from raypath.slides.opening import Slide
from raypath.slides.options import Origin, Tiling
from raypath.slides.overview import Overview, read_overview, resize_mask
from raypath.storage import files

# Any finer, and noise would pass for stain and single nuclei for ink.
_FINEST_SURVEY_MPP = 8.0
_MAX_UNSCANNED_SHARE = 0.5
_MAX_INK_SHARE = 0.05
_MAX_FILLER_SHARE = 0.05
_MAX_MASK_ASPECT_ERROR = 0.05
_MASK_SIDE_PX = 4096
_FILLER_RIM_DISC_PX = 3


@dataclass(frozen=True)
class TilePlan:
    """The candidate tiles of one slide. Their number and the counts in `removed` add up to `grid_tiles`."""

    cells: np.ndarray  # int32 (N, 2): column and row on the grid, row by row
    block: np.ndarray  # int32 (N,): 0 to B - 1
    grid_tiles: int
    removed: dict[str, int]  # a tile counts under the first filter that removes it
    ink_fraction: float  # of the area that is tissue or ink, whether or not ink is removed
    overview: np.ndarray  # uint8 (h, w, 3)


def plan_tiles(
    slide: Slide,
    tiling: Tiling,
    *,
    mask_path: str | None = None,
    mask_origin: Origin = "auto",
    block_side: int | None = None,
) -> TilePlan:
    """Plans a slide, perhaps with no tiles at all.

    Args:
        slide: An open slide.
        tiling: The settings.
        mask_path: An image of the whole slide, non-zero where tiles are wanted, or regions as GeoJSON. It replaces
            tissue and pen finding.
        mask_origin: Where the GeoJSON's coordinates start.
        block_side: A block is a square of this many tiles a side. The default suits the slide's reader.
    """
    grid = slide.grid(tiling)
    user_mask = _read_mask(mask_path, slide, mask_origin) if mask_path else None
    overview = read_overview(slide)
    tissue, ink, filler = _survey(slide, overview, tiling)
    cells = grid.cells()
    boxes = grid.boxes(cells)

    def share_of(mask: np.ndarray) -> np.ndarray:
        left, top, right, bottom = picture_corners(boxes, slide.size_px, mask).T
        total = cv2.integral(mask.view(np.uint8))
        marked = total[bottom, right] - total[top, right] - total[bottom, left] + total[top, left]
        return marked / ((right - left) * (bottom - top))

    rejects = {"unscanned": share_of(overview.unscanned) > _MAX_UNSCANNED_SHARE}
    if user_mask is not None:
        inside = share_of(user_mask)
        rejects["mask"] = (inside == 0) | (inside < tiling.min_tissue)
    else:
        rejects["unscanned"] |= share_of(filler) > _MAX_FILLER_SHARE
        # Where the overview is damaged nothing is known, so those tiles are read, and then kept or counted as corrupt.
        rejects["background"] = (share_of(tissue | ink) < tiling.min_tissue) & (share_of(overview.damaged) == 0)
        rejects["pen"] = share_of(ink) > _MAX_INK_SHARE if tiling.remove_pen else np.zeros(len(cells), bool)

    kept = np.ones(len(cells), bool)
    removed = {}
    for name, rejected in rejects.items():
        removed[name] = int((kept & rejected).sum())
        kept &= ~rejected
    _, block = np.unique(cells[kept, ::-1] // (block_side or slide.block_side), axis=0, return_inverse=True)
    ink_fraction = float(ink.sum() / max(1, (tissue | ink).sum()))
    return TilePlan(cells[kept], block.astype(np.int32), len(cells), removed, ink_fraction, overview.pixels)


def _survey(slide: Slide, overview: Overview, tiling: Tiling) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns masks of tissue, of ink and of black filler. Tissue and ink do not overlap."""
    slide_side_um = max(slide.size_px) * slide.mpp
    height_px, width_px = overview.unscanned.shape
    size_px = fit_within((width_px, height_px), slide_side_um / _FINEST_SURVEY_MPP)
    mpp = slide_side_um / max(size_px)
    pixels = cv2.resize(overview.pixels, size_px, interpolation=cv2.INTER_AREA)
    scanned = ~resize_mask(overview.unscanned | overview.damaged, size_px, min_share=0)
    if tiling.tissue == "h_and_e":
        stain, ink = h_and_e.find_stain(pixels, scanned), h_and_e.find_ink(pixels, mpp)
        filler = np.zeros_like(scanned)
    else:
        # Filler would pass for a blot of pen, and take the dark tissue beside it along. Its rim is dark too.
        filler = find_black_filler(pixels)
        with_rim = cv2.dilate(filler.view(np.uint8), disc(_FILLER_RIM_DISC_PX)) > 0
        pixels[with_rim] = 255
        scanned &= ~with_rim
        close_ups = CloseUps(slide)
        glass = estimate_glass(pixels, scanned, close_ups)
        stain = find_tissue(pixels, scanned, glass)
        ink = find_pen(pixels, mpp, stain, glass, close_ups)
    ink &= scanned
    return fill_holes(stain & ~ink, tiling.fill_holes_um / mpp) & ~ink, ink, filler


def _read_mask(path: str, slide: Slide, origin: Origin) -> np.ndarray:
    """Reads the user's mask, from GeoJSON or from a picture."""
    if not is_drawing(path):
        return _read_picture(path, slide.size_px)
    return read_regions(path, slide.bounds_px, origin).mask(slide.size_px, fit_within(slide.size_px, _MASK_SIDE_PX))


def _read_picture(path: str, slide_size_px: Size) -> np.ndarray:
    """Reads a mask from a picture, which must have the slide's shape."""
    try:
        with Image.open(io.BytesIO(files.read_bytes(path)) if files.is_remote(path) else path) as image:
            bands, values = image.getbands(), np.atleast_3d(np.asarray(image))
    except RunError:
        raise
    except (OSError, Image.DecompressionBombError) as error:
        raise SourceError(
            f"its mask {path} cannot be read ({error}). Give a small PNG or TIFF, or an uncompressed .geojson."
        ) from error
    colour, alpha = (values[..., :-1], values[..., -1]) if bands[-1] == "A" else (values, 1)
    mask = np.logical_and(colour.any(axis=2), alpha)
    height_px, width_px = mask.shape
    expected_px = fit_within(slide_size_px, max(mask.shape))
    if not np.allclose(
        fit_within((width_px, height_px), max(expected_px)), expected_px, _MAX_MASK_ASPECT_ERROR, atol=1
    ):
        raise SourceError(
            f"its mask {path} is {width_px} × {height_px} px, not the shape of the slide "
            f"({slide_size_px[0]} × {slide_size_px[1]} px). Give a mask of the whole slide."
        )
    # Tiles are rounded to the mask's pixels, so a coarse mask is enlarged; a huge one is shrunk.
    return resize_mask(mask, fit_within(slide_size_px, _MASK_SIDE_PX))
