"""Finds the tiles' coordinates, and the attributes that describe them, wherever a feature file keeps them."""

import json
import math
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypath.inputs.features.contents import Contents

# The attribute in which files that raypath exports keep, as JSON, what their format has no place for.
RAYPATH_ATTRIBUTE = "raypath"
COORDS_NAMES = ("coords", "coords_patching", "coordinates", "tile_coords", "patch_coords")
_AXIS_NAMES = (("x", "y"), ("coords_x", "coords_y"))
_MAX_TILES = 20_000_000


@dataclass(frozen=True)
class Header:
    """A feature file without its features: the tiles' corners, the related attributes, and the arrays' names."""

    coords: np.ndarray | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    datasets: tuple[str, ...] = ()

    def text(self, name: str) -> str:
        """Returns an attribute as text, or "" if it is missing or not text."""
        value = self.attributes.get(name)
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        return text if isinstance(text, str) and text != "None" else ""

    def numbers(self, name: str, count: int) -> np.ndarray | None:
        """Returns an attribute as `count` positive numbers, or None if it is not that. A single number is repeated."""
        try:
            values = np.broadcast_to(np.asarray(self.attributes.get(name), float), count)
        except (TypeError, ValueError):
            return None
        return values if (np.isfinite(values) & (values > 0)).all() else None

    def number(self, name: str) -> float | None:
        """Returns an attribute as one positive number, or None if it is not that."""
        values = self.numbers(name, 1)
        return None if values is None else float(values[0])

    @property
    def is_stamp(self) -> bool:
        """Whether STAMP wrote the file."""
        return "feats" in self.datasets and ("extractor" in self.attributes or "augmented" in self.datasets)


def read_header(contents: Contents, features_path: str, rows: int) -> Header:
    """Reads the header of a file with `rows` tiles. `features_path` is "" for a file that only lists tiles.

    Of several arrays of coordinates, the first that has a row for each tile is used, starting beside the features.
    """
    group = posixpath.dirname(features_path)
    attributes = _attributes(contents, features_path)
    readings = [_tile_rows(array, rows) for array in _coordinate_candidates(contents, group, attributes)]
    readable = [boxes for boxes in readings if boxes is not None]
    preferred = [boxes for boxes in readable if len(boxes) == rows] or readable
    coords = preferred[0] if preferred else None
    if coords is not None and coords.shape[1] == 4:
        attributes.setdefault("patch_size_level0", _common_box_size(coords))
    if np.array_equal(attributes.get("patch_level", -1), 0):
        attributes.setdefault("downsample", 1)
    names = tuple(map(posixpath.basename, contents.arrays))
    return Header(None if coords is None else coords[:, :2], _raypath_attributes(attributes) | attributes, names)


def read_top_header(contents: Contents, features_path: str) -> Header:
    """Reads a header whose coordinates may come only from `coords` of (tiles, 2) at the top of an HDF5 file."""
    attributes: dict[str, Any] = {}
    for path in ("", "coords", features_path):
        attributes.update(contents.attributes.get(path, {}))
    coords = contents.arrays.get("coords")
    is_pairs = coords is not None and coords.shape[1:] == (2,)
    corners = _tile_rows(coords, rows=0) if is_pairs else None
    return Header(corners, _raypath_attributes(attributes) | attributes, tuple(contents.arrays))


def _attributes(contents: Contents, features_path: str) -> dict[str, Any]:
    """Merges scalar arrays and the attributes of groups, coordinates and features. The nearest to the features win."""
    stated = [
        (path, {posixpath.basename(path): array[()]}) for path, array in contents.arrays.items() if not array.shape
    ]
    groups = sorted(contents.attributes.keys() - contents.arrays.keys())
    for path in (*groups, *reversed(contents.named(COORDS_NAMES)), features_path):
        stated.append((path, dict(contents.attributes.get(path, {}))))
    stated.sort(key=lambda entry: len(posixpath.commonpath([entry[0], features_path])))
    return {name: value for _, attributes in stated for name, value in attributes.items()}


def _raypath_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Unpacks the JSON attribute of a file that raypath exported, with `raypath_` before each name."""
    try:
        return {f"raypath_{name}": value for name, value in json.loads(attributes[RAYPATH_ATTRIBUTE]).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _coordinate_candidates(contents: Contents, group: str, attributes: Mapping[str, Any]) -> Iterator[Any]:
    """Yields whatever is named like coordinates: arrays, pairs of arrays for x and y, and attributes."""
    for path in sorted(contents.named(COORDS_NAMES), key=lambda path: posixpath.dirname(path) != group):
        yield contents.arrays[path]
    for x_name, y_name in _AXIS_NAMES:
        for x_path, y_path in zip(contents.named([x_name]), contents.named([y_name]), strict=False):
            x, y = contents.arrays[x_path], contents.arrays[y_path]
            if x.shape == y.shape and x.size <= _MAX_TILES:
                yield np.column_stack([np.ravel(x), np.ravel(y)])
    for name in COORDS_NAMES:
        try:
            yield np.asarray(attributes[name], float)
        except (KeyError, TypeError, ValueError):
            continue


def _tile_rows(array: Any, rows: int) -> np.ndarray | None:
    """Returns an array as (tiles, 2) corners or as (tiles, 4) boxes of one size, or None if it is neither."""
    if array.size > 4 * _MAX_TILES:
        return None
    values = np.asarray(array)
    if {"x", "y"} <= set(values.dtype.names or ()):
        values = np.stack([values["x"], values["y"]], axis=-1)
    if values.dtype.kind not in "fiu" or values.ndim < 2:
        return None
    if values.shape[-2:] == (2, rows) and rows != 2:
        values = values.swapaxes(-1, -2)
    # Batch axes have a length of one, before or after that of the tiles.
    tiles = math.prod(values.shape[:-1])
    if tiles not in values.shape[:-1] or values.shape[-1] not in (2, 4):
        return None
    values = values.reshape(tiles, values.shape[-1])
    return values if values.shape[1] == 2 or _common_box_size(values) is not None else None


def _common_box_size(boxes: np.ndarray) -> np.ndarray | None:
    """Returns the common width and height of boxes given as x, y, width, height or as two corners.

    Returns None unless exactly one of these two readings gives all the boxes the same size.
    """
    boxes = boxes.astype(float)
    readings = [np.unique(sides, axis=0) for sides in (boxes[:, 2:], boxes[:, 2:] - boxes[:, :2])]
    equal = [sides[0] for sides in readings if len(sides) == 1 and (sides > 0).all()]
    return equal[0] if len(equal) == 1 else None
