"""Reads the shapes in QuPath's GeoJSON, and finds the image that they were drawn on."""

from pathlib import PurePosixPath

import cv2
import numpy as np

from raypath.errors import InputError, SourceError
from raypath.slides.geojson import SUFFIXES, read_drawing
from raypath.slides.names import slide_name
from raypath.storage import files

_PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg")
_PIXEL_CENTRE = 0.5  # QuPath counts from a pixel's corner


def read_shapes(export: str) -> tuple[np.ndarray, list[list[np.ndarray]]]:
    """Returns the points (n, 2), including the centres of cells' nuclei, and the rings of every other polygon."""
    try:
        shapes = [shape for shape in read_drawing(export).shapes if shape.kind not in ("tile", "cell")]
    except SourceError as error:
        raise InputError(f"{export}: this {error}") from None
    points, outlines = [np.empty((0, 2))], []
    for shape in shapes:
        points.append(shape.points - _PIXEL_CENTRE)
        for polygon in shape.polygons:
            rings = [ring - _PIXEL_CENTRE for ring in polygon]
            if shape.kind == "nucleus":
                points.append(centroid(rings[0])[None])
            else:
                outlines.append(rings)
    return np.concatenate(points), outlines


def centroid(ring: np.ndarray) -> np.ndarray:
    """Returns the centre of the area that a ring encloses, or the mean of its points if it encloses none."""
    moments = cv2.moments((ring - ring[0]).astype(np.float32))
    if not moments["m00"]:
        return ring.mean(0)
    return ring[0] + np.divide((moments["m10"], moments["m01"]), moments["m00"])


def exports_at(uri: str) -> list[str]:
    """Returns the GeoJSON file that a path names, or the files in the folder that it names. A table gives none."""
    with files.storage_errors(uri):
        if not files.filesystem(uri).isdir(uri):
            return [uri] if uri.lower().endswith(SUFFIXES) else []
    exports = [f"{uri}/{file.name}" for file in _files_in(uri) if file.match("[!.]*.geojson")]
    if not exports:
        raise InputError(f"{uri} holds no .geojson file. Export the marks from QuPath uncompressed, or name a table.")
    return exports


def image_for(export: str) -> str:
    """Returns the path of the image beside `name.geojson` or `name.ndpi.geojson`."""
    folder = export.rpartition("/")[0]
    wanted = PurePosixPath(export).stem
    images = []
    for file in _files_in(folder):
        name = file.stem if file.suffix.lower() in _PICTURE_SUFFIXES else slide_name(file.name)
        is_image = name != file.name  # only an image has a suffix removed
        if is_image and wanted in (name, file.name):
            images.append(file.name)
    if not images:
        raise InputError(f"{export}: no image beside it is called '{wanted}'. Give both one name and folder.")
    if len(images) > 1:
        names = " or ".join(images)
        raise InputError(f"{export}: it could belong to {names}. Rename it, such as to {images[0]}.geojson.")
    return f"{folder}/{images[0]}"


def _files_in(folder: str) -> list[PurePosixPath]:
    with files.storage_errors(folder):
        return sorted(map(PurePosixPath, files.filesystem(folder).ls(f"{folder}/", detail=False)))
