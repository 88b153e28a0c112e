"""Reads the GeoJSON that QuPath, old or new, and TRIDENT write."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from raypath.errors import RunError, SourceError
from raypath.slides.readers.base import cause_of
from raypath.storage import files

SUFFIXES = (".geojson", ".json")
# A member of the collections that raypath exports: `bounds` or `image`.
ORIGIN_KEY = "raypath_origin"
_MAX_BYTES = 512 << 20
_MAX_POSITION_PX = 1e9
_GEOMETRIES = ("Point", "MultiPoint", "LineString", "MultiLineString", "Polygon", "MultiPolygon")
_OLDEST_KINDS = {"PathDetectionObject": "detection", "PathTileObject": "tile", "PathCellObject": "cell"}


@dataclass(frozen=True)
class Shape:
    """One geometry, in full-resolution pixels that count from the top left corner of a pixel.

    Attributes:
        kind: QuPath's type of object, `nucleus` for that of a cell, or "".
        classes: Its class, in parts if it is a derived one.
        points: (n, 2).
        polygons: Each a list of rings (n, 2), the outer one first.
    """

    kind: str
    classes: tuple[str, ...]
    points: np.ndarray
    polygons: list[list[np.ndarray]]


@dataclass(frozen=True)
class Drawing:
    """A file's shapes, and whether it shows that they count from the whole image's corner, which QuPath's do not."""

    shapes: list[Shape]
    is_uncropped: bool


def read_drawing(path: str | Path) -> Drawing:
    """Reads every shape at any depth. A SourceError's message is worded to follow the file's name."""
    try:
        if files.size_bytes(str(path)) > _MAX_BYTES:
            raise SourceError(f"is over {_MAX_BYTES >> 20} MB. Export only the objects that are needed.")
        root = json.loads(files.read_bytes(str(path)))
        return Drawing(list(_shapes(root, "", ())), _is_uncropped(root))
    except RunError:
        raise
    except OSError as error:
        raise SourceError(f"cannot be read ({cause_of(error)}). Correct the path.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        cause = f"an object lacks {error}" if isinstance(error, KeyError) else error
        raise SourceError(f"is not whole GeoJSON ({cause}). Export it again, uncompressed.") from None


def _is_uncropped(root: Any) -> bool:
    """Whether TRIDENT or raypath wrote the file with coordinates that count from the whole image's corner."""
    if not isinstance(root, dict):
        return False
    is_trident = any("tissue_id" in (feature.get("properties") or {}) for feature in root.get("features", ()))
    return is_trident or root.get(ORIGIN_KEY) == "image"


def _shapes(node: Any, kind: str, classes: tuple[str, ...]) -> Iterator[Shape]:
    """Yields the shapes in a GeoJSON object or list. `kind` and `classes` are those of the enclosing feature."""
    if isinstance(node, list):
        for child in node:
            yield from _shapes(child, kind, classes)
    elif node["type"] == "Feature":
        properties = node.get("properties") or {}
        kind = properties.get("objectType") or properties.get("object_type") or _OLDEST_KINDS.get(node.get("id"), "")
        classes = _classes(properties.get("classification"))
        if node.get("nucleusGeometry"):
            yield from _shapes(node["nucleusGeometry"], "nucleus", classes)
        elif node["geometry"]:
            yield from _shapes(node["geometry"], kind, classes)
        yield from _shapes(properties.get("childObjects", []), "", ())
    elif node["type"] in ("FeatureCollection", "GeometryCollection"):
        yield from _shapes(node.get("features", node.get("geometries")), kind, classes)
    elif node["type"] not in _GEOMETRIES:
        raise ValueError(f"{str(node['type'])[:40]!r} is not one of its types")
    else:
        geometry, coordinates = node["type"], node["coordinates"]
        points = _positions(coordinates) if geometry in ("Point", "MultiPoint") and coordinates else np.empty((0, 2))
        polygons = {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(geometry, [])
        yield Shape(kind, classes, points, [list(map(_positions, rings)) for rings in polygons if rings])


def _classes(classification: Any) -> tuple[str, ...]:
    """Returns the parts of a QuPath classification, in any of the forms in which QuPath writes it."""
    named = (
        classification.get("names", classification.get("name")) if isinstance(classification, dict) else classification
    )
    return tuple(part.strip() for part in (named.split(":") if isinstance(named, str) else named or ()))


def _positions(coordinates: Any) -> np.ndarray:
    positions = np.array(coordinates, float, ndmin=2)[:, [0, 1]]
    if positions.ndim != 2 or not (np.abs(positions) < _MAX_POSITION_PX).all():
        raise ValueError("a position is not a pair of numbers")
    return positions
