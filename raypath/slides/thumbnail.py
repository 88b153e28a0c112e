"""Draws the picture for review that shows which parts of the slide became tiles."""

import io

import cv2
import numpy as np
from PIL import Image

from raypath.slides.coordinates import picture_corners

_OUTLINE_RGB = (0, 130, 60)
_MIN_OUTLINED_TILE_PX = 16


def draw_thumbnail(overview: np.ndarray, slide_size_px: tuple[int, int], boxes: np.ndarray) -> bytes:
    """Returns a JPEG of the overview, with the level-0 `boxes` outlined and everything else dimmed."""
    corners = picture_corners(boxes.reshape(-1, 4), slide_size_px, overview)
    kept = np.zeros(overview.shape[:2], np.uint8)
    for left, top, right, bottom in corners.tolist():
        kept[top:bottom, left:right] = 1
    picture = np.where(kept[..., None], overview, cv2.convertScaleAbs(overview, alpha=0.6, beta=40))
    # A line round every small tile would hide the tissue, so those get one line round them all.
    picture[kept > cv2.erode(kept, np.ones((3, 3), np.uint8))] = _OUTLINE_RGB
    for left, top, right, bottom in corners[corners[:, 2] - corners[:, 0] >= _MIN_OUTLINED_TILE_PX].tolist():
        picture[top, left:right] = picture[top:bottom, left] = _OUTLINE_RGB
    jpeg = io.BytesIO()
    Image.fromarray(picture).save(jpeg, "JPEG", quality=85)
    return jpeg.getvalue()
