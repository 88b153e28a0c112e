"""QuPath's GeoJSON: its shapes, and the image that they were drawn on."""

from pathlib import PurePosixPath

import cv2
import numpy as np

from raypath.errors import InputError, SourceError
from raypath.slides.geojson import SUFFIXES, read_drawing
from raypath.slides.names import slide_name
from raypath.storage import files

_PICTURES = (".png", ".jpg", ".jpeg")
_PIXEL_CENTRE = 0.5  # QuPath counts from a pixel's corner


def read_shapes(export: str) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    """The points (n, 2), with the centres of cells' nuclei, and the rings of every other polygon."""
    try:
        shapes = [shape for shape in read_drawing(export).shapes if shape.kind not in ("tile", "cell")]
    except SourceError as error:
        raise InputError(f"{export}: this {error}") from None
    points, outlines = [np.empty((0, 2))], []
    for shape in shapes:
        points.append(shape.points - _PIXEL_CENTRE)
        for rings in ([ring - _PIXEL_CENTRE for ring in polygon] for polygon in shape.polygons):
            if shape.kind == "nucleus":
                points.append(centroid(rings[0])[None])
            else:
                outlines.append(rings)
    return np.concatenate(points), outlines


def centroid(ring: np.ndarray) -> np.ndarray:
    """The centre of the area that a ring encloses."""
    moments = cv2.moments((ring - ring[0]).astype(np.float32))
    return ring[0] + np.divide((moments["m10"], moments["m01"]), moments["m00"]) if moments["m00"] else ring.mean(0)


def exports_at(uri: str) -> list[str]:
    """The GeoJSON file that a path names, or those in the folder that it names. A table names none."""
    with files.storage_errors(uri):
        if not files.filesystem(uri).isdir(uri):
            return [uri] if uri.lower().endswith(SUFFIXES) else []
    exports = [f"{uri}/{file.name}" for file in _files_in(uri) if file.match("[!.]*.geojson")]
    if not exports:
        raise InputError(f"{uri} holds no .geojson file. Export the marks from QuPath uncompressed, or name a table.")
    return exports


def image_for(export: str) -> str:
    """The image beside `name.geojson` or `name.ndpi.geojson`."""
    folder, wanted = export.rpartition("/")[0], PurePosixPath(export).stem
    images = [
        file.name
        for file in _files_in(folder)
        if (name := file.stem if file.suffix.lower() in _PICTURES else slide_name(file.name)) != file.name
        and wanted in (name, file.name)
    ]
    if not images:
        raise InputError(f"{export}: no image beside it is called '{wanted}'. Give both one name and folder.")
    if len(images) > 1:
        names = " or ".join(images)
        raise InputError(f"{export}: it could belong to {names}. Rename it, such as to {images[0]}.geojson.")
    return f"{folder}/{images[0]}"


def _files_in(folder: str) -> list[PurePosixPath]:
    with files.storage_errors(folder):
        return sorted(map(PurePosixPath, files.filesystem(folder).ls(f"{folder}/", detail=False)))
