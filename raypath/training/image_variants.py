"""Makes augmented copies of an ordinary image."""

import cv2
import numpy as np

_MAX_TURN_DEG = 30
_BRIGHTNESS = (0.8, 1.2)


def augmented_copy(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns a randomly flipped, rotated and brightened or dimmed copy of a uint8 image (height, width, 3).

    The rotation fills the corners by mirroring the borders.
    """
    height, width = pixels.shape[:2]
    row_step, column_step = rng.choice([1, -1], 2)
    flipped = pixels[::row_step, ::column_step]
    centre = ((width - 1) / 2, (height - 1) / 2)
    rotation = cv2.getRotationMatrix2D(centre, rng.uniform(-_MAX_TURN_DEG, _MAX_TURN_DEG), 1)
    turned = cv2.warpAffine(flipped, rotation, (width, height), borderMode=cv2.BORDER_REFLECT)
    return cv2.convertScaleAbs(turned, alpha=rng.uniform(*_BRIGHTNESS))
