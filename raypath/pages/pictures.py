"""Pictures as addresses that a page can hold."""

import base64
import io

import numpy as np
from PIL import Image

_SMALL_PX = 200


def address(content: bytes, image_format: str) -> str:
    """An encoded picture as a `data:` address."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def jpeg_address(pixels: np.ndarray, max_side_px: int) -> str:
    """uint8 RGB pixels, shrunk if need be."""
    picture, content = Image.fromarray(np.ascontiguousarray(pixels)), io.BytesIO()
    picture.thumbnail((max_side_px, max_side_px))
    # A small picture is shown enlarged, where JPEG's blocks would pass for detail.
    picture.save(content, "JPEG", quality=95 if max(picture.size) < _SMALL_PX else 82)
    return address(content.getvalue(), "jpeg")
