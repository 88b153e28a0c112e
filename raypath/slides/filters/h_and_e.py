"""`tissue: h_and_e`: tells tissue, ink and glass apart by colour alone, which suits H&E on grey glass.

Saved models prepare their slides with this, so what it marks must never change.
"""

import cv2
import numpy as np

from raypath.slides.filters.morphology import channel_range, disc

_MIN_GLASS_BRIGHTNESS = 180
_MAX_GLASS_TINT = 8
_MIN_TISSUE_TINT = 5
_MIN_TISSUE_DARKENING = 20
_MIN_STROKE_UM = 30


def find_stain(pixels: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Marks what is tinted or clearly darker than the glass. Uneven lighting is grey and slight, so it is neither."""
    absorbed = _glass_colour(pixels, scanned) - pixels.astype(np.int16)
    least, most = channel_range(absorbed)
    is_tinted = most - np.maximum(least, 0) >= _MIN_TISSUE_TINT
    return (is_tinted | (most >= _MIN_TISSUE_DARKENING)) & scanned


def find_ink(pixels: np.ndarray, mpp: float) -> np.ndarray:
    """Marks green, blue and black strokes.

    Haematoxylin, eosin and blood absorb green most, whereas green and blue inks absorb red most. Red ink is left,
    since it cannot be told from blood.
    """
    red, green, blue = np.moveaxis(pixels.astype(np.int16), -1, 0)
    darkest, brightest = channel_range(pixels)
    is_green = (green - red > 20) & (red < 0.8 * green)
    is_blue = (blue - red > 40) & (red < 0.55 * blue) & (red <= green)
    is_black = (brightest < 90) & (brightest - darkest < 20)
    strokes = cv2.morphologyEx(
        (is_green | is_blue | is_black).view(np.uint8), cv2.MORPH_OPEN, disc(_MIN_STROKE_UM / mpp)
    )
    # A stroke's rim is mixed with what lies beside it, and has no telling colour.
    return cv2.dilate(strokes, disc(3)) > 0


def _glass_colour(pixels: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Returns the median colour of the bright grey pixels, or white if there are hardly any."""
    darkest, brightest = channel_range(pixels)
    # Pure white is usually a scanner's filler, and brighter than its glass.
    is_glass = scanned & (darkest >= _MIN_GLASS_BRIGHTNESS) & (darkest < 254) & (brightest - darkest <= _MAX_GLASS_TINT)
    if is_glass.sum() <= 0.02 * scanned.sum():
        return np.full(3, 255, np.int16)
    return np.median(pixels[is_glass], axis=0).astype(np.int16)
