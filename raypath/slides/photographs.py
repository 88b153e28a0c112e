"""Decodes an ordinary image file to RGB, as a viewer would show it."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import cv2
import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin

from raypath.errors import SourceError

MAX_PIXELS, MAX_FILE_BYTES = 150_000_000, 2**30
_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_TOO_LARGE = f"it has over {MAX_PIXELS // 10**6} million pixels. Shrink it, or if it is a whole slide use kind: slide."
_CAMERA_BITS = (8, 10, 12, 14, 16)
_PNG_DEPTH_AT = 24


@contextmanager
def opened(content: bytes) -> Iterator[Image.Image]:
    """Opens an image and reads only its header. Raises SourceError if the image cannot be used."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(io.BytesIO(content), formats=_FORMATS) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise SourceError(_TOO_LARGE)
            if _is_stack(image):
                raise SourceError("it holds several frames or channels. Save the one to use as an RGB or grey image.")
            if image.mode in ("F", "I"):
                raise SourceError("it holds 32-bit or signed numbers. Save it with 8 or 16 bits, unsigned.")
            yield image
    except Image.DecompressionBombError:
        raise SourceError(_TOO_LARGE) from None
    except (OSError, ValueError, SyntaxError, cv2.error):
        raise SourceError("it is not a whole PNG, JPEG, TIFF, BMP or WebP image. Copy or save it again.") from None


def decode(content: bytes, max_value: float | None = None) -> np.ndarray:
    """Decodes an image to uint8 (height, width, 3), upright and on white.

    Of 16-bit values, `max_value` becomes 255. Without it, the image's brightest pixel tells how many bits are used.
    """
    with opened(content) as image:
        is_deep = _bits(image, content) > 8
        upright = ImageOps.exif_transpose(image)
        picture = Image.fromarray(_from_16_bits(content, max_value)) if is_deep else upright.convert("RGB")
        if upright.has_transparency_data:
            picture = Image.composite(picture, Image.new("RGB", picture.size, "white"), upright.convert("RGBA"))
        return np.asarray(picture)


def has_16_bits(file: IO[bytes]) -> bool:
    """Whether an image has more than 8 bits a channel, from its header. False for a file that is no image."""
    start = file.read(_PNG_DEPTH_AT + 1)
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
            return _bits(image, start) > 8
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def white_level(content: bytes) -> int:
    """Returns the top of the smallest camera bit depth that holds a 16-bit image, ignoring single hot pixels."""
    with opened(content):
        brightest = int(cv2.medianBlur(_read_16_bits(content), 3).max())
    return min(2**bits - 1 for bits in _CAMERA_BITS if brightest <= 2**bits)


def pixel_digest(pixels: np.ndarray) -> str:
    """Returns a hash that is equal for the same pixels, however they were saved, mirrored or turned by quarters."""
    digests = []
    for turned in (pixels, cv2.transpose(pixels)):
        for flipped in (turned, *(cv2.flip(turned, axes) for axes in (0, 1, -1))):
            digests.append(hashlib.sha256(np.ascontiguousarray(flipped).data).hexdigest()[:24] + str(flipped.shape))
    return min(digests)


def _is_stack(image: Image.Image) -> bool:
    """Whether an image has several frames of one size. Smaller pages, and a camera's second JPEG, are previews."""
    if image.format == "MPO" or getattr(image, "n_frames", 1) == 1:
        return False
    size = image.size
    image.seek(1)
    is_alike = image.size == size
    image.seek(0)
    return is_alike


def _bits(image: Image.Image, content: bytes) -> int:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,)))
    return content[_PNG_DEPTH_AT] if image.format == "PNG" else 8


def _read_16_bits(content: bytes) -> np.ndarray:
    """Decodes all 16 bits. Pillow would keep the upper byte, in which a 12-bit camera's picture is nearly black."""
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if pixels is None:
        raise ValueError
    return pixels


def _from_16_bits(content: bytes, max_value: float | None) -> np.ndarray:
    pixels = _read_16_bits(content)
    white = max_value or min(2**bits - 1 for bits in _CAMERA_BITS if pixels.max() < 2**bits)
    return cv2.convertScaleAbs(pixels, alpha=255 / white)
