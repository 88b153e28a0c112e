"""The parts of an image that were marked, as fields to train on. The rest of a scan is neither read nor taught."""

import math
from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np
from scipy import ndimage

from raypath.cytology.nuclei.fields import Field, is_inside, read_field
from raypath.cytology.nuclei.marks import Marks
from raypath.cytology.nuclei.qupath import centroid
from raypath.errors import SourceError
from raypath.slides.coordinates import Box
from raypath.slides.scans import Scan

# In working pixels, which are 0.92 µm unless nuclei are said to be unusually large or small.
_BLOCK_PX = 256
_MAX_NUCLEUS_PX = 32
_AROUND_MARK_PX = 9
_MAX_BLOCKS = 2000

Outline = list[np.ndarray]


@dataclass(frozen=True)
class Example:
    """One block of a marked image.

    Attributes:
        points: The marks on the field's planes, those of the margin too.
        known: Which pixels of the planes lie in the block and were looked over, uint8.
    """

    field: Field
    points: np.ndarray
    known: np.ndarray

    def only_known(self, points: np.ndarray) -> np.ndarray:
        """Those points on the planes that lie on known pixels."""
        x, y = np.clip(np.rint(points).astype(int), 0, np.subtract(self.known.shape[::-1], 1)).T
        return points[self.known[y, x] > 0]


def read_examples(scan: Scan, marks: Marks, working_mpp: float) -> list[Example]:
    """The marked blocks that are not blank."""
    if scan.mpp is None:
        raise SourceError("it states no pixel size. Give --mpp, in µm per pixel, or an mpp column in the table.")
    step = working_mpp / scan.mpp
    points, outlines = _nuclei_and_outlines(marks, step, scan.backend.bounds_px[:2] if marks.is_cropped else (0, 0))
    width, height = scan.size_px
    if len(outside := points[~is_inside(points, (-1, -1, width + 2, height + 2))]):
        raise SourceError(
            f"{len(outside)} marks, such as ({outside[0, 0]:g}, {outside[0, 1]:g}), lie outside its {width} × "
            f"{height} px. Give x and y in pixels at full resolution."
        )
    areas = _marked_areas(points, outlines, step)
    boxes = _blocks([*points[:, None], *(rings[0] for rings in areas)], round(_BLOCK_PX * step), scan.size_px)
    fields = (read_field(scan, box, working_mpp) for box in boxes)
    examples = [_example(field, points, areas) for field in fields if field.planes]
    return [example for example in examples if example.known.any()]


def _nuclei_and_outlines(marks: Marks, step: float, origin: tuple[int, int]) -> tuple[np.ndarray, list[Outline]]:
    """The centres of nuclei, each once, and the outlines too large to be one."""
    small: list[Outline] = []
    large: list[Outline] = []
    for rings in ([ring + origin for ring in drawn] for drawn in marks.outlines):
        (small if np.ptp(rings[0], axis=0).max() <= _MAX_NUCLEUS_PX * step else large).append(rings)
    return np.unique(np.vstack([marks.points + origin, *(centroid(rings[0]) for rings in small)]), axis=0), large


def _marked_areas(points: np.ndarray, outlines: list[Outline], step: float) -> list[Outline]:
    """Where every nucleus is marked: in rectangles and outlines with a mark, or else in each group's bounding box."""
    areas = [rings for rings in outlines if _is_rectangle(rings[0]) or _holds_any(rings[0], points)]
    return areas or _around_groups(points, _BLOCK_PX * step)


def _is_rectangle(ring: np.ndarray) -> bool:
    return len(np.unique(ring, axis=0)) == 4 and all(len(np.unique(axis)) == 2 for axis in ring.T)


def _holds_any(ring: np.ndarray, points: np.ndarray) -> bool:
    near = points[((points >= ring.min(axis=0)) & (points <= ring.max(axis=0))).all(axis=1)]
    return any(cv2.pointPolygonTest(ring.astype(np.float32), point, measureDist=False) >= 0 for point in near.tolist())


def _around_groups(points: np.ndarray, side_px: float) -> list[Outline]:
    """Marks on touching squares of a grid are one group."""
    if not len(points):
        return []
    squares = ((points - points.min(axis=0)) // side_px).astype(int)
    is_marked = np.zeros(squares.max(axis=0) + 1, bool)
    is_marked[*squares.T] = True
    groups = ndimage.label(is_marked, np.ones((3, 3)))[0][*squares.T]
    corners = [(*points[groups == n].min(axis=0), *points[groups == n].max(axis=0)) for n in np.unique(groups)]
    return [[np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])] for x0, y0, x1, y1 in corners]


def _blocks(shapes: list[np.ndarray], side_px: int, size_px: tuple[int, int]) -> list[Box]:
    """The squares of a grid that the shapes' bounding boxes touch."""
    blocks: set[tuple[int, ...]] = set()
    for shape in shapes:
        on_scan = np.clip(shape + 0.5, 0, np.subtract(size_px, 1)) / side_px
        blocks.update(product(*(range(math.floor(axis.min()), math.floor(axis.max()) + 1) for axis in on_scan.T)))
        if len(blocks) > _MAX_BLOCKS:
            raise SourceError(
                f"its marks cover over {_MAX_BLOCKS:,} squares of {side_px} px. Check its pixel size, or draw "
                "smaller rectangles round the parts in which every nucleus is marked."
            )
    corners = [(column * side_px, row * side_px) for column, row in sorted(blocks)]
    return [(x, y, min(side_px, size_px[0] - x), min(side_px, size_px[1] - y)) for x, y in corners]


def _example(field: Field, points: np.ndarray, areas: list[Outline]) -> Example:
    height, width = field.planes[0].shape[:2]
    points = field.from_scan(points)
    points = points[is_inside(points, (0, 0, width, height))]
    known = np.zeros((height, width), np.uint8)
    for rings in areas:
        cv2.fillPoly(known, [np.rint(field.from_scan(ring)).astype(np.int32) for ring in rings], 1)
    for point in np.rint(points).astype(int).tolist():
        cv2.circle(known, point, _AROUND_MARK_PX, 1, cv2.FILLED)
    pixels = np.indices((height, width))[::-1].reshape(2, -1).T
    return Example(field, points, known * is_inside(field.to_scan(pixels), field.box).reshape(height, width))
