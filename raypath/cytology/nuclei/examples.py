"""Reads the marked parts of an image as training examples. The rest of a scan is neither read nor trained on."""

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
        points: The marks on the field's planes, including those in the margin.
        known: Which pixels of the planes lie in the block and in an area where every nucleus is marked, uint8.
    """

    field: Field
    points: np.ndarray
    known: np.ndarray

    def only_known(self, points: np.ndarray) -> np.ndarray:
        """Returns the points on the planes that lie where `known` is set."""
        x, y = np.clip(np.rint(points).astype(int), 0, np.subtract(self.known.shape[::-1], 1)).T
        return points[self.known[y, x] > 0]


def read_examples(scan: Scan, marks: Marks, working_mpp: float) -> list[Example]:
    """Reads the marked blocks that are not blank."""
    if scan.mpp is None:
        raise SourceError("it states no pixel size. Give --mpp, in µm per pixel, or an mpp column in the table.")
    step = working_mpp / scan.mpp
    origin = scan.backend.bounds_px[:2] if marks.is_cropped else (0, 0)
    points, outlines = _nuclei_and_outlines(marks, step, origin)
    width, height = scan.size_px
    outside = points[~is_inside(points, (-1, -1, width + 2, height + 2))]
    if len(outside):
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
    """Returns the distinct centres of nuclei, and the outlines that are too large to be a nucleus."""
    small: list[Outline] = []
    large: list[Outline] = []
    for outline in marks.outlines:
        rings = [ring + origin for ring in outline]
        if np.ptp(rings[0], axis=0).max() <= _MAX_NUCLEUS_PX * step:
            small.append(rings)
        else:
            large.append(rings)
    centres = np.vstack([marks.points + origin, *(centroid(rings[0]) for rings in small)])
    return np.unique(centres, axis=0), large


def _marked_areas(points: np.ndarray, outlines: list[Outline], step: float) -> list[Outline]:
    """Returns the areas in which every nucleus is marked.

    These are the rectangles and the outlines that hold a mark or, if there are none, the bounding box of each group of
    marks.
    """
    areas = [rings for rings in outlines if _is_rectangle(rings[0]) or _holds_any(rings[0], points)]
    return areas or _group_bounding_boxes(points, _BLOCK_PX * step)


def _is_rectangle(ring: np.ndarray) -> bool:
    return len(np.unique(ring, axis=0)) == 4 and all(len(np.unique(axis)) == 2 for axis in ring.T)


def _holds_any(ring: np.ndarray, points: np.ndarray) -> bool:
    """Returns whether any of the points lies in or on the ring."""
    near = points[((points >= ring.min(axis=0)) & (points <= ring.max(axis=0))).all(axis=1)]
    return any(cv2.pointPolygonTest(ring.astype(np.float32), point, measureDist=False) >= 0 for point in near.tolist())


def _group_bounding_boxes(points: np.ndarray, side_px: float) -> list[Outline]:
    """Returns the bounding box of each group of marks. Marks on touching squares of a grid are one group."""
    if not len(points):
        return []
    squares = ((points - points.min(axis=0)) // side_px).astype(int)
    is_marked = np.zeros(squares.max(axis=0) + 1, bool)
    is_marked[*squares.T] = True
    group_of_square, _ = ndimage.label(is_marked, np.ones((3, 3)))
    groups = group_of_square[*squares.T]
    boxes: list[Outline] = []
    for group in np.unique(groups):
        members = points[groups == group]
        x0, y0 = members.min(axis=0)
        x1, y1 = members.max(axis=0)
        boxes.append([np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])])
    return boxes


def _blocks(shapes: list[np.ndarray], side_px: int, size_px: tuple[int, int]) -> list[Box]:
    """Returns the squares of a grid that the shapes' bounding boxes touch."""
    blocks: set[tuple[int, ...]] = set()
    for shape in shapes:
        on_scan = np.clip(shape + 0.5, 0, np.subtract(size_px, 1)) / side_px
        columns, rows = (range(math.floor(axis.min()), math.floor(axis.max()) + 1) for axis in on_scan.T)
        blocks.update(product(columns, rows))
        if len(blocks) > _MAX_BLOCKS:
            raise SourceError(
                f"its marks cover over {_MAX_BLOCKS:,} squares of {side_px} px. Check its pixel size, or draw "
                "smaller rectangles round the parts in which every nucleus is marked."
            )
    corners = [(column * side_px, row * side_px) for column, row in sorted(blocks)]
    return [(x, y, min(side_px, size_px[0] - x), min(side_px, size_px[1] - y)) for x, y in corners]


def _example(field: Field, points: np.ndarray, areas: list[Outline]) -> Example:
    """Builds a field's example from marks and marked areas in level-0 pixels."""
    height, width = field.planes[0].shape[:2]
    points = field.from_scan(points)
    points = points[is_inside(points, (0, 0, width, height))]
    annotated = np.zeros((height, width), np.uint8)
    for rings in areas:
        cv2.fillPoly(annotated, [np.rint(field.from_scan(ring)).astype(np.int32) for ring in rings], 1)
    for point in np.rint(points).astype(int).tolist():
        cv2.circle(annotated, point, _AROUND_MARK_PX, 1, cv2.FILLED)
    pixels = np.indices((height, width))[::-1].reshape(2, -1).T
    return Example(field, points, annotated * is_inside(field.to_scan(pixels), field.box).reshape(height, width))
