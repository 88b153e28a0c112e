"""PNG, JPEG, WebP, BMP and TIFF pictures as libvips images, which are decoded from top to bottom as they are used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

import numpy as np
from PIL import BmpImagePlugin, PngImagePlugin

from raypath.errors import SourceError
from raypath.slides.readers.base import RGB, Contents, channel_names, is_plausible
from raypath.slides.readers.stored_tiles import MAX_STORED_TILE_PX
from raypath.slides.readers.vips import libvips

Picture = Any  # pyvips.Image

_DTYPES: dict[str, np.dtype] = {"uchar": np.dtype(np.uint8), "ushort": np.dtype(np.uint16)}
_MAX_INTERLACED_PIXELS = 16_384**2
_BAND_ROWS = 64
_CLIPPED_JFIF_DPI = 65_535


@contextmanager
def decoding_errors(refusal: str = "it cannot be decoded") -> Iterator[None]:
    """Reports what libvips cannot decode as a fault of the file."""
    try:
        yield
    except libvips().Error as error:
        cause = (error.detail or error.message).strip().splitlines()[0]
        raise SourceError(
            f"{refusal} ({cause}). If it is damaged or truncated, copy it again; "
            "otherwise convert it to a tiled RGB TIFF."
        ) from error


def load_picture(path: str, signature: bytes) -> Picture:
    """Opens a picture as grey or RGB, perhaps with alpha, in 8 or 16 bits.

    A JPEG or WebP is turned as its EXIF tag says.
    """
    images = libvips().Image
    options = {"access": "sequential", "fail_on": "error"}
    if signature.startswith(b"\x89PNG"):
        if _is_animated_png(path):
            raise _animation()
        picture = images.pngload(path, **options)
    elif signature.startswith((b"\xff\xd8", b"RIFF")):
        load = images.webpload if signature == b"RIFF" else images.jpegload
        picture = load(path, **options)
        if signature == b"RIFF" and _field(picture, "n-pages", 1) > 1:
            raise _animation()
        if _field(picture, "orientation", 1) != 1:
            picture = load(path, **options | {"access": "random"}).autorot()
    elif signature.startswith(b"BM"):
        picture = _load_bmp(path)
    else:
        raise ValueError("Unsupported or missing image file")
    if _field(picture, "interlaced", 0) and picture.width * picture.height > _MAX_INTERLACED_PIXELS:
        raise SourceError(
            f"it is progressive or interlaced and has over {_MAX_INTERLACED_PIXELS // 10**6} million pixels, too many "
            "to decode at once. Save it without that option, or as a tiled TIFF."
        )
    return _as_grey_or_rgb(picture)


def load_tiff_page(path: str, page: int) -> Picture:
    """Opens a TIFF page as grey or RGB, without turning it.

    libtiff expands palettes and single bits, and inverts grey in which 0 is white.
    """
    options = {"access": "sequential", "fail_on": "error", "unlimited": True}  # or it refuses strips over 50 MB
    return _as_grey_or_rgb(libvips().Image.tiffload(path, page=page, **options))


def write_raw(picture: Picture, file: BinaryIO) -> None:
    """Writes a picture's rows to a file, uncompressed, as they are decoded."""
    region = libvips().Region.new(picture)
    with decoding_errors():
        for top in range(0, picture.height, _BAND_ROWS):
            file.write(region.fetch(0, top, picture.width, min(_BAND_ROWS, picture.height - top)))


def picture_contents(picture: Picture) -> Contents:
    """Returns a picture's channels and bit depth. Colour is brightfield, and grey is not."""
    is_colour = picture.bands >= 3
    dtype = _DTYPES[picture.format]
    return Contents(RGB if is_colour else channel_names([], 1), is_colour, dtype, 8 * dtype.itemsize)


def picture_mpp(picture: Picture) -> tuple[float, float] | None:
    """The stated resolution, unless it is meant for printers or was too high for a JPEG's header to hold."""
    per_mm = picture.xres, picture.yres
    if not all(per_mm) or round(picture.xres * 25.4) == _CLIPPED_JFIF_DPI:
        return None
    mpp_xy = 1000 / per_mm[0], 1000 / per_mm[1]
    return mpp_xy if all(map(is_plausible, mpp_xy)) else None


def picture_profile(picture: Picture) -> bytes | None:
    """Returns a picture's embedded ICC profile, if any."""
    return _field(picture, "icc-profile-data", None)


def _field(picture: Picture, name: str, default: Any) -> Any:
    return picture.get(name) if picture.get_typeof(name) else default


def _as_grey_or_rgb(picture: Picture) -> Picture:
    if picture.interpretation == "cmyk":
        if picture_profile(picture):
            picture = picture.icc_transform("srgb", embedded=True)
        else:  # With no profile to say otherwise, each ink takes away one colour.
            white = np.iinfo(_DTYPES[picture.format]).max
            picture = ((white - picture[:3]) * (white - picture[3]) / white).rint().cast(picture.format)
            picture = picture.copy(interpretation="srgb" if picture.format == "uchar" else "rgb16")
    elif picture.interpretation in ("labq", "labs", "lab"):
        picture = picture.colourspace("srgb")
    if picture.format not in _DTYPES or picture.bands > 4:
        raise SourceError("its colour space cannot be read. Save it as RGB or grey, with 8 or 16 bits.")
    return picture


def _animation() -> SourceError:
    return SourceError("it is an animation. Save one frame, or save the stack as an OME-TIFF.")


def _is_animated_png(path: str) -> bool:
    """Whether a PNG has several frames, of which libvips would silently give the first."""
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            return image.is_animated
    except (OSError, SyntaxError) as error:  # The file has been read before, so this is about its content.
        raise ValueError(error) from error


def _load_bmp(path: str) -> Picture:
    """Decodes a whole BMP with Pillow, since libvips has no loader for it."""
    try:
        with BmpImagePlugin.BmpImageFile(path) as image:
            if image.width * image.height > MAX_STORED_TILE_PX**2:
                raise SourceError("it is a BMP too large to decode at once. Save it as a PNG or a tiled TIFF.")
            mode = "RGBA" if image.has_transparency_data else "RGB"
            if image.mode in ("1", "L"):
                mode = "L"
            return libvips().Image.new_from_array(np.asarray(image.convert(mode)))
    except (OSError, SyntaxError) as error:
        raise ValueError(error) from error
