"""Converts tissue, attention and cells to the GeoJSON objects that QuPath imports. Positions are given on level 0."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import shapely

from raypath.explain.heatmaps import Scale
from raypath.slides.coordinates import Size
from raypath.slides.geojson import ORIGIN_KEY

Feature = dict[str, Any]

_TOP_TILES = 8
_LEAST_TOP_SHARES = 1.5
_TISSUE = {"name": "Tissue", "color": [0, 130, 60]}
_TOP = {"name": "High attention", "color": [205, 15, 30]}
_CLASS_COLOURS = ((0, 114, 178), (213, 94, 0), (0, 158, 115), (204, 121, 167), (230, 159, 0), (86, 180, 233))


def collection(features: Iterable[Feature], *, is_uncropped: bool) -> bytes:
    """Returns a GeoJSON file with a line for each feature."""
    lines = ",\n".join(json.dumps(feature, separators=(",", ":"), allow_nan=False) for feature in features)
    origin = "image" if is_uncropped else "bounds"
    return f'{{"type":"FeatureCollection","{ORIGIN_KEY}":"{origin}","features":[\n{lines}\n]}}\n'.encode()


def tissue(boxes: np.ndarray, origin_px: Size) -> Iterator[Feature]:
    """Yields an annotation round each group of tiles, with its holes."""
    for outline in _outlines(boxes - (*origin_px, 0, 0)):
        yield _feature(outline, {"objectType": "annotation", "classification": _TISSUE})


def contours(boxes: np.ndarray) -> Iterator[Feature]:
    """Yields the outline of each group of tiles, as TRIDENT stores tissue contours."""
    for number, outline in enumerate(_outlines(boxes)):
        yield _feature(outline, {"tissue_id": number})


def attention(boxes: np.ndarray, weights: np.ndarray, scale: Scale, origin_px: Size) -> Iterator[Feature]:
    """Yields a tile object for each box, and annotations for the top few that have well over an even share."""
    boxes = boxes - (*origin_px, 0, 0)

    def measurements(row: int) -> dict[str, Any]:
        weight = float(weights[row])
        return {
            "measurements": {"attention": _six_digits(weight), "times an even share": _six_digits(weight / scale.even)}
        }

    for row, colour in enumerate(scale.colours(weights).tolist()):
        yield _feature(_rectangle(*boxes[row].tolist()), {"objectType": "tile", "color": colour} | measurements(row))
    for rank, row in enumerate(np.argsort(-weights, kind="stable")[:_TOP_TILES].tolist(), 1):
        if weights[row] >= _LEAST_TOP_SHARES * scale.even:
            properties = {"objectType": "annotation", "name": f"rank {rank}", "classification": _TOP}
            yield _feature(_rectangle(*boxes[row].tolist()), properties | measurements(row))


def cells(
    positions: np.ndarray, side_px: float, scores: np.ndarray | None, classes: Sequence[str], origin_px: Size
) -> Iterator[Feature]:
    """Yields a square detection round each nucleus.

    With `scores` (cells, classes), each detection has its probabilities and its likeliest class.
    """
    half_px = round(side_px / 2, 2)
    centres = positions.astype(float) + 0.5 - origin_px  # QuPath counts from a pixel's corner
    for row, (x, y) in enumerate(centres.tolist()):
        properties: dict[str, Any] = {"objectType": "detection"}
        if scores is not None:
            called = int(scores[row].argmax())
            colour = _CLASS_COLOURS[called % len(_CLASS_COLOURS)]
            properties["classification"] = {"name": classes[called], "color": colour}
            properties["measurements"] = {
                f"p_{name}": _six_digits(p) for name, p in zip(classes, scores[row], strict=True)
            }
        yield _feature(_rectangle(x - half_px, y - half_px, 2 * half_px, 2 * half_px), properties)


def _outlines(boxes: np.ndarray) -> list[list[Any]]:
    """Returns the rings of each polygon in the boxes' union, closing the one-pixel gaps that rounding leaves."""
    left, top, width, height = boxes[np.lexsort(boxes[:, :2].T)].T
    # Joining each row's runs first leaves the union a small share of the polygons.
    starts = np.flatnonzero(np.r_[True, (np.diff(top) != 0) | (np.diff(left) > width[:-1] + 1)])
    right = np.maximum.reduceat(left + width, starts)
    runs = shapely.box(left[starts] - 1, top[starts] - 1, right + 1, (top + height)[starts] + 1)
    union = shapely.union_all(runs).buffer(-1, join_style="mitre").simplify(0)
    return [
        [np.rint(ring.coords).astype(int).tolist() for ring in (polygon.exterior, *polygon.interiors)]
        for polygon in shapely.get_parts(union)
    ]


def _rectangle(x: float, y: float, width: float, height: float) -> list[Any]:
    left, top, right, bottom = (round(side, 2) for side in (x, y, x + width, y + height))
    return [[(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]]


def _feature(rings: list[Any], properties: dict[str, Any]) -> Feature:
    return {"type": "Feature", "geometry": {"type": "Polygon", "coordinates": rings}, "properties": properties}


def _six_digits(value: float) -> float:
    return float(f"{value:.6g}")
