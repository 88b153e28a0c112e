"""Draws a pair of scans' quality picture: the overlay, the drift field, and some kept and dropped cells."""

from collections.abc import Callable

import cv2
import numpy as np

from raypath.cytology.filters import KEPT, VERDICTS
from raypath.cytology.registration.overlay import overlay
from raypath.storage.files import Arrays

_SHOWN_CELLS = 5
_CELL_PX = 96
_CAPTION_PX = 26
_ARROWS_PER_SIDE = 24
_MAX_DOTS = 5000
_DARK_GREY = (30, 30, 30)
_RED = (215, 40, 40)


def draw_quality(
    whole: np.ndarray,
    size_px: tuple[int, int],
    cells: Arrays,
    verdicts: np.ndarray,
    pixels_of: Callable[[int], list[np.ndarray]],
) -> np.ndarray:
    """Returns the RGB picture. `whole` is the scans' overlay, and `pixels_of` gives a cell in both modalities."""
    points = cells["position"] * whole.shape[1] / size_px[0]
    field, caption = _drift_field(whole.shape, points, cells["shift"], verdicts)
    rows = [
        np.hstack([_captioned(whole, "Brightfield (magenta) over fluorescence (green)"), _captioned(field, caption)])
    ]
    for verdict, name in enumerate(VERDICTS):
        indices = np.flatnonzero(verdicts == verdict)
        if len(indices):
            shown = indices[np.linspace(0, len(indices) - 1, min(len(indices), _SHOWN_CELLS)).astype(int)]
            strip = np.hstack([_cell_thumbnails(*pixels_of(cell)) for cell in shown])
            rows.append(_captioned(strip, f"{name}: {len(indices):,}"))
    width = max(row.shape[1] for row in rows)
    return np.vstack([np.pad(row, ((0, 0), (0, width - row.shape[1]), (0, 0)), constant_values=255) for row in rows])


def _drift_field(
    shape: tuple[int, ...], points: np.ndarray, shifts: np.ndarray, verdicts: np.ndarray
) -> tuple[np.ndarray, str]:
    """Draws kept cells' shifts as arrows and dropped cells as red dots. Returns the picture and its caption."""
    canvas = np.full(shape, 245, np.uint8)
    kept = verdicts == KEPT
    for x, y in points[~kept][:: len(points) // _MAX_DOTS + 1].astype(int).tolist():
        cv2.circle(canvas, (x, y), 2, _RED, cv2.FILLED)
    if not kept.any():
        return canvas, "Dropped cells are red"
    spacing_px = max(shape[:2]) / _ARROWS_PER_SIDE
    _, first_in_each_square = np.unique(points[kept] // spacing_px, axis=0, return_index=True)
    arrows = np.flatnonzero(kept)[first_in_each_square]
    longest_px = max(1.0, float(np.hypot(*shifts[arrows].T).max()))
    for start, shift in zip(points[arrows], shifts[arrows], strict=True):
        tail, tip = np.rint([start, start + shift * spacing_px / longest_px]).astype(int).tolist()
        cv2.arrowedLine(canvas, tail, tip, _DARK_GREY, line_type=cv2.LINE_AA, tipLength=0.25)
    return canvas, f"Shifts of kept cells, the longest {longest_px:.0f} px. Dropped cells are red"


def _cell_thumbnails(brightfield: np.ndarray, fluorescence: np.ndarray) -> np.ndarray:
    """Draws one cell in brightfield, in fluorescence and as an overlay, side by side."""
    channels = np.array_split(np.arange(fluorescence.shape[2]), min(3, fluorescence.shape[2]))
    glow = np.dstack([fluorescence[..., channels[band % len(channels)]].mean(2) for band in (2, 1, 0)])
    pictures = (
        np.broadcast_to(brightfield, (*brightfield.shape[:2], 3)),
        (glow * 255 / max(1, glow.max())).astype(np.uint8),
        overlay(brightfield, fluorescence, np.eye(2, 3)),
    )
    small = [cv2.resize(picture, (_CELL_PX, _CELL_PX), interpolation=cv2.INTER_AREA) for picture in pictures]
    return np.pad(np.hstack(small), ((0, 0), (0, 16), (0, 0)), constant_values=255)


def _captioned(picture: np.ndarray, caption: str) -> np.ndarray:
    framed = np.pad(picture, ((_CAPTION_PX, 4), (4, 4), (0, 0)), constant_values=255)
    return cv2.putText(
        framed, caption, (4, _CAPTION_PX - 8), cv2.FONT_HERSHEY_SIMPLEX, 0.55, _DARK_GREY, 1, cv2.LINE_AA
    )
