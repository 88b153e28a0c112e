"""Reads the nuclei that a user marked, from a table or from QuPath."""

from dataclasses import dataclass

import numpy as np

from raypath.cytology.nuclei.qupath import exports_at, image_for, read_shapes
from raypath.errors import InputError, Problems
from raypath.tables.table import read_table


@dataclass(frozen=True)
class Marks:
    """What was drawn on one image, in level-0 pixels.

    Attributes:
        points: The centres of nuclei, (n, 2).
        outlines: Each a list of rings (n, 2). A small outline is a nucleus, and a large one a fully marked area.
        mpp: The image's pixel size, if the table gives it.
        is_cropped: Whether positions start at the scanned bounds, to which QuPath crops a slide.
    """

    image: str
    points: np.ndarray
    outlines: tuple[list[np.ndarray], ...] = ()
    mpp: float | None = None
    is_cropped: bool = False


def read_marks(uri: str) -> list[Marks]:
    """Reads a table with the columns image, x and y, a GeoJSON file, or a folder of those."""
    exports = exports_at(uri)
    if not exports:
        return _read_marks_table(uri)
    problems = Problems()
    marks = []
    for export in exports:
        with problems.gathered():
            points, outlines = read_shapes(export)
            marks.append(Marks(image_for(export), points, tuple(outlines), is_cropped=True))
    problems.raise_any()
    return marks


def _read_marks_table(uri: str) -> list[Marks]:
    table = read_table(uri, "image")
    images = table.paths("image")
    points = np.column_stack([table.numbers("x"), table.numbers("y")])
    mpps = np.array(table.numbers("mpp") if table.find("mpp") else [np.nan] * len(images))
    rows_by_image: dict[str, list[int]] = {}
    for row, image in enumerate(images):
        if not image or np.isnan(points[row]).any():
            raise InputError(f"{table.at(row)}: a mark needs an image, an x and a y. Complete or remove the row.")
        rows_by_image.setdefault(image, []).append(row)
    marks = []
    for image, rows in rows_by_image.items():
        stated = np.unique(mpps[rows][~np.isnan(mpps[rows])]).tolist()
        if len(stated) > 1 or any(mpp <= 0 for mpp in stated):
            raise InputError(f"{uri}: {image} has the mpp {stated}. Give an image one pixel size, above 0.")
        marks.append(Marks(image, points[rows], mpp=stated[0] if stated else None))
    return marks
