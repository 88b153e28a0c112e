"""A case page's cells: those that each model scored highest, in every modality."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from raypath.explain.findings import Finding
from raypath.pages.pictures import jpeg_address
from raypath.storage.bags import StoredBag, pool
from raypath.storage.cells import Layout, pixels_uris, read_cells

_SHOWN_CELLS, _MAX_CLASSES, _CELL_PX = 8, 3, 192


@dataclass(frozen=True)
class Cell:
    """A cell's score, where to find it, and its picture by modality."""

    probability: float
    place: str
    pictures: dict[str, str]


@dataclass(frozen=True)
class Gallery:
    """The cells that a model finds most like a class, and how many of all it calls that."""

    model: str
    label: str
    is_positive: bool
    called: int
    total: int
    cells: list[Cell]


def galleries(name: str, bags: Sequence[StoredBag], findings: Sequence[Finding]) -> list[Gallery]:
    """A gallery per model of the study's positive class, or without one of each of the likeliest classes."""
    scoring = [finding for finding in findings if name in finding.cells]
    if not scoring:
        return []
    records, layout = pool([bag.read() for bag in bags]).records, Layout.of(bags[0].manifest)
    uris, found = list(map(pixels_uris, bags)), []
    for finding in scoring:
        scores, positive = finding.cells[name], finding.card.positive
        for label in np.argsort(-scores.mean(0))[:_MAX_CLASSES].tolist() if positive is None else [positive]:
            top = np.argsort(-scores[:, label], kind="stable")[:_SHOWN_CELLS]
            own_uris = [uris[records["source"][row]][records["file"][row]] for row in top]
            pictures = _pictures(read_cells(own_uris, records["row"][top].tolist(), layout.shape), layout)
            cells = [
                Cell(float(scores[row, label]), _place(records, row, bags), own)
                for row, own in zip(top.tolist(), pictures, strict=True)
            ]
            called = int((scores.argmax(1) == label).sum())
            found.append(
                Gallery(finding.name, finding.card.classes[label], label == positive, called, len(scores), cells)
            )
    return found


def _place(records: dict[str, np.ndarray], row: int, bags: Sequence[StoredBag]) -> str:
    source = bags[records["source"][row]].manifest.source.rpartition("/")[2]
    where = "x {:.0f}, y {:.0f}".format(*records["position"][row]) if "position" in records else f"cell {row}"
    return f"{where} of {source}" if len(bags) > 1 else where


def _pictures(cells: np.ndarray, layout: Layout) -> list[dict[str, str]]:
    shown = {own: _as_rgb(cells[..., layout.slice_of([own])], own) for own in layout.channels}
    return [{own: jpeg_address(rgb[row], _CELL_PX) for own, rgb in shown.items()} for row in range(len(cells))]


def _as_rgb(cells: np.ndarray, modality: str) -> np.ndarray:
    """Fluorescence channels go in their order to blue, green and red, brightened alike for all the cells."""
    if modality == "brightfield":
        return cells[..., :3] if cells.shape[3] >= 3 else cells[..., :1].repeat(3, axis=3)
    groups = np.array_split(np.arange(cells.shape[3]), min(3, cells.shape[3]))
    glow = np.stack([cells[..., groups[band % len(groups)]].mean(3) for band in (2, 1, 0)], axis=3)
    return (glow * 255 / max(1, np.quantile(glow, 0.999))).clip(0, 255).astype(np.uint8)
