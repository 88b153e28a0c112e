"""Augmented copies of an ordinary image."""

import cv2
import numpy as np

_MAX_TURN_DEG, _BRIGHTNESS = 30, (0.8, 1.2)


def variant_of(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """uint8 (height, width, 3) flipped at random, turned with mirrored borders, and made brighter or darker."""
    height, width = pixels.shape[:2]
    down, across = rng.choice([1, -1], 2)
    turn = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), rng.uniform(-_MAX_TURN_DEG, _MAX_TURN_DEG), 1)
    turned = cv2.warpAffine(pixels[::down, ::across], turn, (width, height), borderMode=cv2.BORDER_REFLECT)
    return cv2.convertScaleAbs(turned, alpha=rng.uniform(*_BRIGHTNESS))
