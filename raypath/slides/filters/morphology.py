"""Operations on low-resolution pictures and masks that the tissue and pen finders share."""

import cv2
import numpy as np


def fill_holes(tissue: np.ndarray, width_px: float) -> np.ndarray:
    """Adds the gaps narrower than `width_px`: fat cells, alveoli and lumina, even where their walls are broken."""
    kernel = disc(width_px)
    # Without a margin of glass, the strip between tissue and the picture's edge would count as a gap.
    margin = len(kernel)
    closed = cv2.morphologyEx(np.pad(tissue, margin).view(np.uint8), cv2.MORPH_CLOSE, kernel)
    return closed[margin:-margin, margin:-margin] > 0


def channel_range(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest channel of each pixel."""
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def disc(diameter_px: float) -> np.ndarray:
    """A round structuring element with an odd side."""
    side_px = 2 * int(diameter_px / 2) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side_px, side_px))


def sample_points(mask: np.ndarray, count: int) -> np.ndarray:
    """The columns and rows (n, 2) of up to `count` marked pixels from all over a mask, the same on every run."""
    marked = np.flatnonzero(mask)
    count = min(count, len(marked))
    # One from each of equal runs. Even steps could fall in step with the rows, and stay in one column.
    within_runs = np.random.default_rng(0).random(count)
    chosen = marked[((np.arange(count) + within_runs) * len(marked) / max(1, count)).astype(int)]
    rows, columns = np.divmod(chosen, mask.shape[1])
    return np.column_stack([columns, rows])
