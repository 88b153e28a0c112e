"""A case page's cells: those that each model scored highest, in every modality."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raypath.explain.findings import Finding
from raypath.pages.pictures import jpeg_data_url
from raypath.storage.bags import StoredBag, pool
from raypath.storage.cells import Layout, pixels_uris, read_cells

_SHOWN_CELLS = 8
_MAX_CLASSES = 3
_CELL_PX = 192


@dataclass(frozen=True)
class Cell:
    """A cell's score, where to find it, and its picture by modality."""

    probability: float
    place: str
    pictures: dict[str, str]


@dataclass(frozen=True)
class Gallery:
    """The cells that a model scores highest for a class. It assigns `called` of all `total` cells to that class."""

    model: str
    label: str
    is_positive: bool
    called: int
    total: int
    cells: list[Cell]


def galleries(name: str, bags: Sequence[StoredBag], findings: Sequence[Finding]) -> list[Gallery]:
    """Returns each model's gallery of the positive class, or of each of the likeliest classes if none is positive."""
    scoring = [finding for finding in findings if name in finding.cells]
    if not scoring:
        return []
    records = pool([bag.read() for bag in bags]).records
    layout = Layout.of(bags[0].manifest)
    uris_by_bag = [pixels_uris(bag) for bag in bags]
    shown = []
    for finding in scoring:
        scores = finding.cells[name]
        positive = finding.card.positive
        labels = np.argsort(-scores.mean(0))[:_MAX_CLASSES].tolist() if positive is None else [positive]
        for label in labels:
            top = np.argsort(-scores[:, label], kind="stable")[:_SHOWN_CELLS]
            uris = [uris_by_bag[records["source"][row]][records["file"][row]] for row in top]
            pictures = _pictures(read_cells(uris, records["row"][top].tolist(), layout.shape), layout)
            cells = [
                Cell(float(scores[row, label]), _place(records, row, bags), by_modality)
                for row, by_modality in zip(top.tolist(), pictures, strict=True)
            ]
            called = int((scores.argmax(1) == label).sum())
            shown.append(
                Gallery(finding.name, finding.card.classes[label], label == positive, called, len(scores), cells)
            )
    return shown


def _place(records: dict[str, np.ndarray], row: int, bags: Sequence[StoredBag]) -> str:
    """Describes where a cell is: its position or number, and its file if the patient has several."""
    source = bags[records["source"][row]].manifest.source.rpartition("/")[2]
    where = "x {:.0f}, y {:.0f}".format(*records["position"][row]) if "position" in records else f"cell {row}"
    return f"{where} of {source}" if len(bags) > 1 else where


def _pictures(cells: np.ndarray, layout: Layout) -> list[dict[str, str]]:
    """Returns each cell's picture by modality, as `data:` URLs."""
    rgb_by_modality = {
        modality: _as_rgb(cells[..., layout.slice_of([modality])], modality) for modality in layout.channels
    }
    return [
        {modality: jpeg_data_url(rgb[row], _CELL_PX) for modality, rgb in rgb_by_modality.items()}
        for row in range(len(cells))
    ]


def _as_rgb(cells: np.ndarray, modality: str) -> np.ndarray:
    """Converts one modality of the cells to RGB.

    Fluorescence channels go in their order to blue, green and red, brightened alike for all the cells.
    """
    if modality == "brightfield":
        return cells[..., :3] if cells.shape[3] >= 3 else cells[..., :1].repeat(3, axis=3)
    groups = np.array_split(np.arange(cells.shape[3]), min(3, cells.shape[3]))
    rgb = np.stack([cells[..., groups[band % len(groups)]].mean(3) for band in (2, 1, 0)], axis=3)
    return (rgb * 255 / max(1, np.quantile(rgb, 0.999))).clip(0, 255).astype(np.uint8)
