"""Finds the tiles' coordinates, and the attributes that describe them, wherever a feature file keeps them."""

import json
import math
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypath.inputs.features.contents import Contents

# In files that raypath exports, JSON of what the format has no place for.
OWN_ATTRIBUTE = "raypath"
COORDS_NAMES = ("coords", "coords_patching", "coordinates", "tile_coords", "patch_coords")
_AXIS_NAMES = (("x", "y"), ("coords_x", "coords_y"))
_MAX_TILES = 20_000_000


@dataclass(frozen=True)
class Header:
    """All but the features: the tiles' corners, the attributes that bear on them, and the arrays' names."""

    coords: np.ndarray | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    datasets: tuple[str, ...] = ()

    def text(self, name: str) -> str:
        value = self.attributes.get(name)
        text = value.decode(errors="replace") if isinstance(value, bytes) else value
        return text if isinstance(text, str) and text != "None" else ""

    def numbers(self, name: str, count: int) -> np.ndarray | None:
        """An attribute that holds this many positive numbers, or one for all."""
        try:
            values = np.broadcast_to(np.asarray(self.attributes.get(name), float), count)
        except (TypeError, ValueError):
            return None
        return values if (np.isfinite(values) & (values > 0)).all() else None

    def number(self, name: str) -> float | None:
        values = self.numbers(name, 1)
        return None if values is None else float(values[0])

    @property
    def is_stamp(self) -> bool:
        return "feats" in self.datasets and ("extractor" in self.attributes or "augmented" in self.datasets)


def read_header(contents: Contents, features_path: str, rows: int) -> Header:
    """The header of a file with `rows` tiles. `features_path` is "" in a file that only lists tiles.

    Of several arrays of coordinates, the first that has a row for each tile is used, starting beside the features.
    """
    group = posixpath.dirname(features_path)
    attributes = _attributes(contents, features_path)
    found = [
        boxes for array in _candidates(contents, group, attributes) if (boxes := _tile_rows(array, rows)) is not None
    ]
    coords = next((boxes for boxes in found if len(boxes) == rows), found[0] if found else None)
    if coords is not None and coords.shape[1] == 4:
        attributes.setdefault("patch_size_level0", _sides(coords))
    if np.array_equal(attributes.get("patch_level", -1), 0):
        attributes.setdefault("downsample", 1)
    names = tuple(map(posixpath.basename, contents.arrays))
    return Header(None if coords is None else coords[:, :2], _own_attributes(attributes) | attributes, names)


def read_top_header(contents: Contents, features_path: str) -> Header:
    """The header as far as `coords` of (tiles, 2), at the top of an HDF5 file, gives it."""
    attributes: dict[str, Any] = {}
    for path in ("", "coords", features_path):
        attributes.update(contents.attributes.get(path, {}))
    coords = contents.arrays.get("coords")
    is_pairs = coords is not None and coords.shape[1:] == (2,)
    corners = _tile_rows(coords, rows=0) if is_pairs else None
    return Header(corners, _own_attributes(attributes) | attributes, tuple(contents.arrays))


def _attributes(contents: Contents, features_path: str) -> dict[str, Any]:
    """Scalar arrays, and the attributes of groups, coordinates and features. Those nearest to the features win."""
    stated = [
        (path, {posixpath.basename(path): array[()]}) for path, array in contents.arrays.items() if not array.shape
    ]
    groups = sorted(contents.attributes.keys() - contents.arrays.keys())
    for path in (*groups, *reversed(contents.named(COORDS_NAMES)), features_path):
        stated.append((path, dict(contents.attributes.get(path, {}))))
    stated.sort(key=lambda entry: len(posixpath.commonpath([entry[0], features_path])))
    return {name: value for _, attributes in stated for name, value in attributes.items()}


def _own_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return {f"raypath_{name}": value for name, value in json.loads(attributes[OWN_ATTRIBUTE]).items()}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _candidates(contents: Contents, group: str, attributes: Mapping[str, Any]) -> Iterator[Any]:
    """Whatever is named like coordinates: arrays, pairs of arrays for x and y, and attributes."""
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
    """An array as (tiles, 2) corners or (tiles, 4) boxes of one size, if it can be read as either."""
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
    return values if values.shape[1] == 2 or _sides(values) is not None else None


def _sides(boxes: np.ndarray) -> np.ndarray | None:
    """The size of boxes given as x, y, width, height or as two corners. Only one reading makes them all equal."""
    boxes = boxes.astype(float)
    readings = [np.unique(sides, axis=0) for sides in (boxes[:, 2:], boxes[:, 2:] - boxes[:, :2])]
    equal = [sides[0] for sides in readings if len(sides) == 1 and (sides > 0).all()]
    return equal[0] if len(equal) == 1 else None
