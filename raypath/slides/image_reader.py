"""PNG, JPEG and other plain pictures, which can only be decoded whole."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import imagecodecs
import numpy as np
from PIL import Image, ImageOps

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Level, window
from raypath.slides.reader import RGB, Contents, Patch, channel_names
from raypath.slides.stored_tiles import MAX_CELL_PX, MAX_STORED_TILE_PX
from raypath.slides.transparency import flatten

_FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_MAX_PIXELS = MAX_STORED_TILE_PX**2
_TOO_LARGE = f"it has over {_MAX_PIXELS // 10**6} million pixels, too many to decode at once. Save it as a tiled TIFF."


class ImageReader:
    """Holds one picture in memory, turned as a viewer would show it."""

    name = "image"
    scene_count = 1
    max_cell_px = MAX_CELL_PX

    def __init__(self, path: str) -> None:
        self.mpp_xy: tuple[float, float] | None = None  # A picture's resolution is meant for printers.
        self._pixels = np.atleast_3d(_decode(path))
        height_px, width_px, samples = self._pixels.shape
        self.levels = [Level((width_px, height_px), (1, 1))]
        self.bounds_px: Box = (0, 0, width_px, height_px)
        channels = RGB if samples >= 3 else channel_names([], 1)
        self.contents = Contents(channels, samples >= 3, self._pixels.dtype, 8 * self._pixels.itemsize)

    def icc_profile(self) -> bytes | None:
        return None

    def close(self) -> None:
        pass

    def read(
        self, grid: Grid, cells: np.ndarray, shrink: int, *, plane: int = 0, draft: bool = False
    ) -> Iterator[Patch | None]:
        for cell in cells.tolist():
            box = grid.level_box(*cell)
            pixels = np.zeros((box[3], box[2], self._pixels.shape[2]), self._pixels.dtype)
            inside = self._pixels[window(self.bounds_px, box)]
            pixels[: len(inside), : inside.shape[1]] = inside
            has_alpha = pixels.shape[2] > len(self.contents.channels)
            yield flatten(pixels, self.contents) if has_alpha else Patch(pixels, np.zeros(pixels.shape[:2], bool))


def _decode(path: str) -> np.ndarray:
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=_FORMATS) as image,
        ):
            if image.width * image.height > _MAX_PIXELS:
                raise SourceError(_TOO_LARGE)
            if image.format in ("PNG", "WEBP") and getattr(image, "is_animated", False):
                raise SourceError("it is an animation. Save one frame, or save the stack as an OME-TIFF.")
            if image.format == "PNG":
                return imagecodecs.png_decode(Path(path).read_bytes())  # Pillow would cut 16-bit colour to 8.
            mode = "L" if image.mode in ("1", "L") else "RGBA" if image.has_transparency_data else "RGB"
            return np.asarray(ImageOps.exif_transpose(image).convert(mode))
    except Image.DecompressionBombError as error:
        raise SourceError(_TOO_LARGE) from error
    except OSError as error:  # The file has been read before, so this is about its content.
        raise ValueError(error) from error
