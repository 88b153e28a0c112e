"""Regions drawn in QuPath, or TRIDENT's contours, as a mask of the slide."""

from dataclasses import dataclass

import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Size
from raypath.slides.geojson import SUFFIXES, read_drawing
from raypath.slides.options import Origin

Polygon = list[np.ndarray]

_NOT_REGIONS = ("detection", "tile", "cell", "nucleus")
# Other classes with a star are only left out of QuPath's measurements, and `Region*` marks what is wanted.
_IGNORED = ("ignore*", "ignore")


@dataclass(frozen=True)
class Regions:
    """Polygons on level 0: those that are wanted, and those that are cut out of them."""

    wanted: list[Polygon]
    ignored: list[Polygon]

    def mask(self, slide_size_px: Size, size_px: Size) -> np.ndarray:
        """A picture of the whole slide that marks each pixel whose centre is wanted."""
        mask = np.zeros(size_px[::-1], bool)
        scale = np.divide(size_px, slide_size_px)
        for polygons, is_wanted in (self.wanted, True), (self.ignored, False):
            for rings in polygons:
                window, inside = _filled([ring * scale for ring in rings], size_px)
                mask[window][inside] = is_wanted
        return mask


def is_drawing(path: str) -> bool:
    """Whether a mask is GeoJSON, and not a picture."""
    return path.lower().endswith(SUFFIXES)


def read_regions(path: str, bounds_px: Box, origin: Origin = "auto") -> Regions:
    """The annotations in a GeoJSON file, on a slide of which `bounds_px` was scanned.

    Raises:
        SourceError: The file is unreadable, has no region, or has one that misses the slide.
    """
    try:
        drawing = read_drawing(path)
    except SourceError as error:
        raise SourceError(f"its mask {path} {error}") from None
    is_uncropped = drawing.is_uncropped if origin == "auto" else origin == "image"
    corner_px = (0, 0) if is_uncropped else bounds_px[:2]
    regions = Regions([], [])
    for shape in drawing.shapes:
        if shape.kind not in _NOT_REGIONS:
            is_ignored = any(name.lower() in _IGNORED for name in shape.classes)
            polygons = regions.ignored if is_ignored else regions.wanted
            polygons += [[ring + corner_px for ring in rings] for rings in shape.polygons]
    if not regions.wanted:
        raise SourceError(
            f"its mask {path} has no region to use. Draw the tissue as area annotations of any class but Ignore*, "
            "or empty that cell of the cohort to have tissue found."
        )
    start, stop = np.array(bounds_px[:2]), np.add(bounds_px[:2], bounds_px[2:])
    outer_rings = [rings[0] for rings in regions.wanted]
    if missing := [ring for ring in outer_rings if (ring.min(0) >= stop).any() or (ring.max(0) <= start).any()]:
        (x, y), (left, top), (right, bottom) = (point - corner_px for point in (missing[0][0], start, stop))
        origin_hint = f", or set mask_origin: {'bounds' if is_uncropped else 'image'}" if start.any() else ""
        raise SourceError(
            f"{len(missing)} of the {len(outer_rings)} regions in its mask {path} miss the slide: one is at "
            f"({x:.0f}, {y:.0f}) px, and the slide spans ({left}, {top}) to ({right}, {bottom}). "
            f"Check that they were drawn on this slide{origin_hint}."
        )
    return regions


def _filled(rings: Polygon, size_px: Size) -> tuple[tuple[slice, slice], np.ndarray]:
    """A polygon's window on a picture, and the pixels there that have an odd number of its edges to their left.

    OpenCV also fills the pixels that an edge touches, which would leak a region into the tiles beside it.
    """
    starts, ends = np.vstack(rings), np.vstack([np.roll(ring, -1, axis=0) for ring in rings])
    (left, top), (right, bottom) = np.rint([starts.min(0), starts.max(0)]).clip(0, size_px).astype(int)
    first, stop = np.sort(np.rint([starts[:, 1], ends[:, 1]]).clip(top, bottom).astype(int), axis=0)
    counts = stop - first
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = np.arange(len(edges)) - (counts.cumsum() - stop)[edges]
    (x, y), (dx, dy) = starts[edges].T, (ends - starts)[edges].T
    columns = np.rint(x + (rows + 0.5 - y) * dx / dy).clip(left, right).astype(int)
    crossings = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(crossings, (rows - top, columns - left), 1)
    return (slice(top, bottom), slice(left, right)), np.logical_xor.accumulate(crossings, axis=1)[:, :-1]
