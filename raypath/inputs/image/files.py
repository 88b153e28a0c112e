"""Reads an input's image files, and finds the one scale on which all its 16-bit images are read."""

import io
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from raypath.errors import SourceError
from raypath.slides import photographs
from raypath.storage import files

_HEADERS_AT_ONCE = 16
_DECODED_AT_ONCE = 4
# Every command searches for the white level again, so only a sample is decoded. A brighter image outside it is refused.
_MAX_DECODED = 200
_ALWAYS_8_BITS = (".jpg", ".jpeg", ".bmp", ".webp")


def read_image_file(uri: str) -> bytes:
    """Returns an image file's bytes, and refuses a file that is too large."""
    if files.identity(uri)[1] > photographs.MAX_FILE_BYTES:
        raise SourceError("it is over 1 GiB. Shrink it, or if it is a whole slide use kind: slide.")
    return files.read_bytes(uri)


def common_white_level(uris: Sequence[str]) -> int | None:
    """Returns the white level of the brightest 16-bit image, or None if there is no such image.

    Files that cannot be read are passed over here, and fail when their bags are made.
    """
    candidates = sorted(uri for uri in uris if not uri.lower().endswith(_ALWAYS_8_BITS))
    with ThreadPoolExecutor(_HEADERS_AT_ONCE) as threads:
        has_16_bits = list(threads.map(_has_16_bits, candidates))
    uris_16_bit = [uri for uri, is_16_bit in zip(candidates, has_16_bits, strict=True) if is_16_bit]
    if not uris_16_bit:
        return None
    sample = uris_16_bit[:: math.ceil(len(uris_16_bit) / _MAX_DECODED)]
    with ThreadPoolExecutor(_DECODED_AT_ONCE) as threads:
        return max(threads.map(_white_level, sample)) or None


def require_within(content: bytes, white_level: int) -> None:
    """Raises SourceError for a 16-bit image whose bright parts would all become white."""
    if not photographs.has_16_bits(io.BytesIO(content)):
        return
    needed = photographs.white_level(content)
    if needed > white_level:
        raise SourceError(
            f"it uses {needed.bit_length()} bits, and this input's images are read with {white_level.bit_length()}. "
            f"Save it on their scale, or train with `max_value: {needed}`."
        )


def _has_16_bits(uri: str) -> bool:
    try:
        with files.reading(uri) as file:
            return photographs.has_16_bits(file)
    except OSError:
        return False


def _white_level(uri: str) -> int:
    """Returns an image's white level, or 0 if the image cannot be read."""
    try:
        return photographs.white_level(read_image_file(uri))
    except (OSError, SourceError):
        return 0
