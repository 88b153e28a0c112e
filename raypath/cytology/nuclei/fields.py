"""Reads a region of a scan at the working pixel size of a nucleus detector.

Every field is cut from one grid of working pixels that starts at the scan's origin, so two fields agree exactly
wherever they overlap.
"""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from raypath.errors import SourceError
from raypath.slides.coordinates import Box
from raypath.slides.scans import Scan

# How far a detector may look from a nucleus, and the grid that the U-Net's three poolings need.
REACH_PX = 32
ALIGN_PX = 8
# The rest of the margin holds the nuclei that those inside the region could merge with.
_MARGIN_PX = REACH_PX + ALIGN_PX

_DEPTHS_UM = (0.0, -2.0, 2.0)
_WHOLE_STEP_TOLERANCE = 0.03
_SPOT_WINDOW = np.ones((25, 25), np.uint8)
_SPOT_MAX_BRIGHTNESS = 0.95
_PROBE_PX = 256


@dataclass(frozen=True)
class Field:
    """A region and its margin, in working pixels.

    Attributes:
        box: The region, in level-0 pixels.
        step: Level-0 pixels per working pixel.
        origin: The working pixel (x, y) at the top left of the planes.
        planes: Each uint8 (height, width, 1 or 3), the middle one first. A blank region has none.
    """

    box: Box
    step: float
    origin: tuple[int, int]
    planes: tuple[np.ndarray, ...]

    def to_scan(self, points: np.ndarray) -> np.ndarray:
        """Converts points on the planes to level-0 points."""
        return (points + self.origin + 0.5) * self.step - 0.5

    def from_scan(self, points: np.ndarray) -> np.ndarray:
        """Converts level-0 points to points on the planes."""
        return (points + 0.5) / self.step - 0.5 - self.origin


def is_inside(points: np.ndarray, box: Box) -> np.ndarray:
    """Returns which points lie on a pixel of the box. Of boxes that tile a scan, exactly one holds each point."""
    corner = np.subtract(box[:2], 0.5)
    return ((points >= corner) & (points < corner + box[2:])).all(axis=1)


def green(plane: np.ndarray) -> np.ndarray:
    """Returns the green channel, which haematoxylin darkens most, or a grey plane's only channel."""
    return cv2.extractChannel(plane, plane.shape[2] // 2)


def dark_spots(plane: np.ndarray) -> np.ndarray:
    """Returns a mask of where a nucleus could be: the pixels that are darker than their surroundings.

    Glass, its noise and a scan's edge are not.
    """
    smooth = cv2.blur(green(plane), (5, 5))
    surroundings = cv2.morphologyEx(smooth, cv2.MORPH_CLOSE, _SPOT_WINDOW)
    return smooth < cv2.convertScaleAbs(surroundings, alpha=_SPOT_MAX_BRIGHTNESS)


def detection_planes(scan: Scan) -> list[int]:
    """Returns the focal planes to search for nuclei.

    These are the middle plane, then the nearest to 2 µm either side of it, or the first and last if depths are unknown.
    """
    middle = scan.planes // 2
    if scan.planes_um is None:
        return list(dict.fromkeys([middle, 0, scan.planes - 1]))
    depths_um = np.subtract(scan.planes_um, scan.planes_um[middle])
    nearest = [int(np.abs(depths_um - depth).argmin()) for depth in _DEPTHS_UM]
    return list(dict.fromkeys([middle, *nearest]))


def read_field(scan: Scan, box: Box, working_mpp: float) -> Field:
    """Reads a box of level-0 pixels and its margin. Only the middle plane is read if that is blank."""
    if scan.mpp is None:
        raise SourceError("it states no pixel size. Give its mpp, in µm per pixel.")
    if len(scan.channels) != 1 and not scan.is_brightfield:
        raise SourceError(f"it has the channels {', '.join(scan.channels)}. Nuclei are found in RGB or grey scans.")
    if scan.dtype.kind != "u":
        raise SourceError(f"its pixels are {scan.dtype}. Export it with 8 or 16 bits, unsigned.")
    step = working_mpp / scan.mpp
    if abs(round(step) / step - 1) <= _WHOLE_STEP_TOLERANCE:
        step = round(step)
    columns, rows = _span(box[0], box[2], step), _span(box[1], box[3], step)
    origin = (columns.start, rows.start)
    white = _white_level(scan)
    planes = []
    for plane in detection_planes(scan):
        planes.append(_read_plane(scan, plane, columns, rows, step, white))
        if len(planes) == 1 and not dark_spots(planes[0]).any():
            return Field(box, step, origin, ())
    return Field(box, step, origin, tuple(planes))


def _span(start: int, length: int, step: float) -> range:
    """Returns the working pixels that cover a stretch of level-0 pixels and its margin."""
    first = math.floor(start / step / ALIGN_PX)
    stop = math.ceil((start + length) / step / ALIGN_PX)
    return range(first * ALIGN_PX - _MARGIN_PX, stop * ALIGN_PX + _MARGIN_PX)


def _white_level(scan: Scan) -> int:
    """Returns the top of the range of pixel values in use.

    Cameras store 10 to 14 bits in 16 without stating it, so the range is estimated from the brightness of the glass.
    """
    stated = 2**scan.bit_depth - 1
    if scan.bit_depth <= 8:
        return stated
    corners = [(scan.size_px[0] * quarter // 4, scan.size_px[1] * quarter // 4) for quarter in (1, 2, 3)]
    pixels = np.stack([scan.read((x, y, _PROBE_PX, _PROBE_PX), scan.planes // 2) for x, y in corners])
    scanned = pixels[(pixels > 0) & (pixels < stated)]
    return 2 ** max(8, int(scanned.max()).bit_length()) - 1 if scanned.size else stated


def _read_plane(scan: Scan, plane: int, columns: range, rows: range, step: float, white: int) -> np.ndarray:
    """Reads some working pixels of one plane as uint8.

    The reader shrinks by the nearest whole factor, and what remains of the step is interpolated.
    """
    shrink = max(1, round(step))
    # Rounded to 1/32, positions are exact in float32 wherever the field starts.
    xs, ys = (np.rint(((np.array(span) + 0.5) * step / shrink - 0.5) * 32) / 32 for span in (columns, rows))
    left, top = math.floor(xs[0]), math.floor(ys[0])
    width, height = math.ceil(xs[-1]) + 1 - left, math.ceil(ys[-1]) + 1 - top
    pixels = scan.read((left * shrink, top * shrink, width * shrink, height * shrink), plane, shrink)
    pixels = cv2.convertScaleAbs(pixels, alpha=255 / white)
    # A grey scan is black beyond its edges, and a pixel that straddles one is part black.
    pixels[: max(0, -top)] = pixels[max(0, scan.size_px[1] // shrink - top) :] = 255
    pixels[:, : max(0, -left)] = pixels[:, max(0, scan.size_px[0] // shrink - left) :] = 255
    if step != shrink:
        map_x, map_y = np.meshgrid((xs - left).astype(np.float32), (ys - top).astype(np.float32))
        pixels = cv2.remap(pixels, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return pixels.reshape(len(rows), len(columns), -1)
