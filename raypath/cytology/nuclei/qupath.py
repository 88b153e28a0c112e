"""QuPath's GeoJSON: its shapes, and the image that they were drawn on."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from raypath.errors import InputError
from raypath.slides.names import slide_name

_PICTURES = (".png", ".jpg", ".jpeg")


def read_shapes(export: Path) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    """The points (n, 2), with the centres of cells' nuclei, and the rings of every other polygon."""
    points, outlines = [np.empty((0, 2))], []
    try:
        for geometry, is_nucleus in _geometries(json.loads(export.read_bytes())):
            kind, coordinates = geometry["type"], geometry["coordinates"]
            if kind in ("Point", "MultiPoint") and coordinates:
                points.append(_positions(coordinates))
            for polygon in {"Polygon": [coordinates], "MultiPolygon": coordinates}.get(kind, []):
                rings = [_positions(ring) for ring in polygon]
                if is_nucleus:
                    points.append(centroid(rings[0])[None])
                elif rings:
                    outlines.append(rings)
    except OSError as error:
        raise InputError(f"{export}: cannot be read ({error.strerror}). Correct the path.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{export}: this is not whole GeoJSON ({error}). Export it again, uncompressed.") from None
    return np.concatenate(points), outlines


def centroid(ring: np.ndarray) -> np.ndarray:
    """The centre of the area that a ring encloses."""
    moments = cv2.moments((ring - ring[0]).astype(np.float32))
    return ring[0] + np.divide((moments["m10"], moments["m01"]), moments["m00"]) if moments["m00"] else ring.mean(0)


def image_for(export: Path) -> str:
    """The image beside `name.geojson` or `name.ndpi.geojson`."""
    images = [
        file
        for file in sorted(export.parent.iterdir())
        if (name := file.stem if file.suffix.lower() in _PICTURES else slide_name(file.name)) != file.name
        and export.stem in (name, file.name)
    ]
    if not images:
        raise InputError(f"{export}: no image beside it is called '{export.stem}'. Give both one name and folder.")
    if len(images) > 1:
        names = " or ".join(image.name for image in images)
        raise InputError(f"{export}: it could belong to {names}. Rename it, such as to {images[0].name}.geojson.")
    return str(images[0])


def _geometries(node: Any) -> Iterator[tuple[dict[str, Any], bool]]:
    """Each geometry at any depth, and whether it is known to be a nucleus. Tiles and cells' outlines are left out."""
    if isinstance(node, list):
        for child in node:
            yield from _geometries(child)
    elif node["type"] == "Feature":
        properties = node.get("properties") or {}
        kind = properties.get("objectType", properties.get("object_type"))
        if node.get("nucleusGeometry"):
            yield node["nucleusGeometry"], True
        elif node["geometry"] and kind not in ("tile", "cell"):
            yield from _geometries(node["geometry"])
        yield from _geometries(properties.get("childObjects", []))
    elif node["type"] in ("FeatureCollection", "GeometryCollection"):
        yield from _geometries(node.get("features", node.get("geometries")))
    else:
        yield node, False


def _positions(coordinates: Any) -> np.ndarray:
    positions = np.array(coordinates, float, ndmin=2)[:, [0, 1]] - 0.5  # QuPath counts from a pixel's corner
    if positions.ndim != 2 or not np.isfinite(positions).all():
        raise ValueError("a position is not a pair of numbers")
    return positions
