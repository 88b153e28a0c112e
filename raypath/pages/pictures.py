"""Turns pictures into `data:` URLs, so that a page needs no other file."""

import base64
import io

import numpy as np
from PIL import Image

_SMALL_PX = 200


def data_url(content: bytes, image_format: str) -> str:
    """Returns an encoded picture as a `data:` URL."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def jpeg_data_url(pixels: np.ndarray, max_side_px: int) -> str:
    """Returns uint8 RGB pixels as a JPEG's `data:` URL, shrunk to `max_side_px` if they are larger."""
    picture = Image.fromarray(np.ascontiguousarray(pixels))
    content = io.BytesIO()
    picture.thumbnail((max_side_px, max_side_px))
    # A small picture is shown enlarged, where JPEG's blocks would pass for detail.
    picture.save(content, "JPEG", quality=95 if max(picture.size) < _SMALL_PX else 82)
    return data_url(content.getvalue(), "jpeg")
