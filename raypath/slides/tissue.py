"""Tells tissue, ink and glass apart on a low-resolution picture.

Thresholds are fixed distances from the colour of the slide's own glass. One fitted to the histogram, such as Otsu's,
would follow the darkest stain and lose the pale tissue beside it.
"""

import cv2
import numpy as np

_MIN_GLASS_BRIGHTNESS = 180
_MAX_GLASS_TINT = 8
_MIN_TISSUE_TINT = 5
_MIN_TISSUE_DARKENING = 20
_MIN_STROKE_UM = 30


def find_stain(pixels: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Marks what is tinted or clearly darker than the glass. Uneven lighting is grey and slight, so it is neither."""
    absorbed = _glass_colour(pixels, scanned) - pixels.astype(np.int16)
    least, most = _channel_range(absorbed)
    is_tinted = most - np.maximum(least, 0) >= _MIN_TISSUE_TINT
    return (is_tinted | (most >= _MIN_TISSUE_DARKENING)) & scanned


def fill_holes(tissue: np.ndarray, width_px: float) -> np.ndarray:
    """Adds the gaps narrower than `width_px`: fat cells, alveoli and lumina, even where their walls are broken."""
    disc = _disc(width_px)
    # Without a margin of glass, the strip between tissue and the picture's edge would count as a gap.
    margin = len(disc)
    closed = cv2.morphologyEx(np.pad(tissue, margin).view(np.uint8), cv2.MORPH_CLOSE, disc)
    return closed[margin:-margin, margin:-margin] > 0


def find_ink(pixels: np.ndarray, mpp: float) -> np.ndarray:
    """Marks green, blue and black strokes.

    Haematoxylin, eosin and blood absorb green most, whereas green and blue inks absorb red most. Red ink is left,
    since it cannot be told from blood.
    """
    red, green, blue = np.moveaxis(pixels.astype(np.int16), -1, 0)
    darkest, brightest = _channel_range(pixels)
    is_green = (green - red > 20) & (red < 0.8 * green)
    is_blue = (blue - red > 40) & (red < 0.55 * blue) & (red <= green)
    is_black = (brightest < 90) & (brightest - darkest < 20)
    strokes = cv2.morphologyEx(
        (is_green | is_blue | is_black).view(np.uint8), cv2.MORPH_OPEN, _disc(_MIN_STROKE_UM / mpp)
    )
    # A stroke's rim is mixed with what lies beside it, and has no telling colour.
    return cv2.dilate(strokes, _disc(3)) > 0


def _glass_colour(pixels: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    darkest, brightest = _channel_range(pixels)
    # Pure white is usually a scanner's filler, and brighter than its glass.
    is_glass = scanned & (darkest >= _MIN_GLASS_BRIGHTNESS) & (darkest < 254) & (brightest - darkest <= _MAX_GLASS_TINT)
    if is_glass.sum() <= 0.02 * scanned.sum():
        return np.full(3, 255, np.int16)
    return np.median(pixels[is_glass], axis=0).astype(np.int16)


def _channel_range(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    red, green, blue = np.moveaxis(pixels, -1, 0)
    return np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)


def _disc(diameter_px: float) -> np.ndarray:
    side_px = 2 * int(diameter_px / 2) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side_px, side_px))
