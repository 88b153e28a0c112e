"""Opens a slide or scan: picks its backend and settles its pixel size, from headers alone."""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self
from xml.etree.ElementTree import ParseError

from openslide import OpenSlide, OpenSlideError
from tifffile import TiffFile

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Grid, Size, tile_grid
from raypath.slides.czi_reader import CziReader
from raypath.slides.image_reader import ImageReader
from raypath.slides.ndpi_reader import NdpiReader
from raypath.slides.openslide_reader import OpenSlideReader
from raypath.slides.options import Tiling
from raypath.slides.reader import Choice, Reader
from raypath.slides.tiff_header import require_one_colour_plane
from raypath.slides.tiff_layout import Layout, slide_layout, stack_layout
from raypath.slides.tiff_reader import TiffReader
from raypath.slides.tiff_segments import has_plain_tiles

# From a 100× oil objective to a 1× overview. Beyond lie unit errors and print resolutions such as 72 dpi.
_MIN_MPP, _MAX_MPP = 0.07, 16.0
_EXPECTED = f"slides have {_MIN_MPP:g} to {_MAX_MPP:g}"
MAX_SIDE_PX = 2_000_000
_CZI_SIGNATURE = b"ZISR"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Other vendors' TIFFs overlap or offset their tiles in ways that only OpenSlide knows.
_PLAIN_TIFF_VENDORS = ("aperio", "generic-tiff")
# tifffile takes a damaged tag's value as it comes, so the error can be of nearly any type. libCZI raises RuntimeError.
_HEADER_ERRORS = (
    OpenSlideError,
    ParseError,
    struct.error,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RuntimeError,
)


@dataclass(frozen=True)
class OpenFile:
    """Owns a backend."""

    backend: Reader

    @property
    def size_px(self) -> Size:
        return self.backend.levels[0].size_px

    def close(self) -> None:
        self.backend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Slide(OpenFile):
    """An open slide, for one thread at a time."""

    mpp_xy: tuple[float, float]
    mpp_source: Literal["header", "cohort"]

    @property
    def width_px(self) -> int:
        return self.size_px[0]

    @property
    def height_px(self) -> int:
        return self.size_px[1]

    @property
    def bounds_px(self) -> Box:
        """The scanned part of level 0. QuPath counts from its top left; boxes here count from the whole image's."""
        return self.backend.bounds_px

    @property
    def mpp(self) -> float:
        """The side in µm of a square with the area of one level-0 pixel."""
        return math.sqrt(self.mpp_xy[0] * self.mpp_xy[1])

    @property
    def reader(self) -> str:
        return self.backend.name

    def grid(self, tiling: Tiling) -> Grid:
        """Where the tiles lie. Reads no pixels, and raises SourceError if the slide is too coarse for them."""
        return tile_grid(self.backend.levels, self.mpp_xy, tiling)


def open_slide(path: str, *, mpp: float | None = None) -> Slide:
    """Opens a local slide file. `mpp` overrides the pixel size in its header.

    Raises:
        SourceError: The file is unreadable, is not one brightfield plane, or has no plausible pixel size.
    """
    with opened(path, _slide_backend) as backend:
        return Slide(backend, _pixel_size(backend.mpp_xy, mpp), "header" if mpp is None else "cohort")


@contextmanager
def opened(path: str, open_backend: Callable[[str], Reader]) -> Iterator[Reader]:
    """Gives the file's backend, and closes it only if the block fails. Any fault of the file is a SourceError."""
    try:
        backend = open_backend(path)
    except OSError as error:
        raise SourceError(f"it cannot be read ({error.strerror or error}). Check its path and permissions.") from error
    except _HEADER_ERRORS as error:
        raise SourceError(
            f"it cannot be opened as a slide ({error}). If it is damaged or truncated, copy it again; "
            "otherwise convert it to a tiled pyramidal TIFF."
        ) from error
    with ExitStack() as on_failure:
        on_failure.callback(backend.close)
        width_px, height_px = backend.levels[0].size_px
        if max(width_px, height_px) > MAX_SIDE_PX:
            raise SourceError(f"it claims {width_px:,} × {height_px:,} px, more than any slide. Export it again.")
        yield backend
        on_failure.pop_all()


def scan_backend(path: str, choice: Choice) -> Reader:
    """A backend that knows the file's planes and channels, or else the one that reads it as a slide."""
    signature, vendor = _identify(path)
    is_tiff = signature in _TIFF_SIGNATURES
    is_ndpi = path.lower().endswith((".ndpi", ".ndpis")) or (is_tiff and vendor == "hamamatsu")
    if signature == _CZI_SIGNATURE:
        return CziReader(path, choice)
    is_plain_tiff = is_tiff and not is_ndpi and vendor in (*_PLAIN_TIFF_VENDORS, None)
    if is_plain_tiff and (reader := _tiff_reader(path, lambda tiff: stack_layout(tiff, choice))):
        return reader
    choice.scene_among([path])
    choice.time_among(1)
    if is_ndpi:
        return NdpiReader(path)
    return _slide_backend(path) if vendor else ImageReader(path)


def _slide_backend(path: str) -> Reader:
    signature, vendor = _identify(path)

    def layout_if_plain(tiff: TiffFile) -> Layout | None:
        require_one_colour_plane(tiff)
        return slide_layout(tiff) if vendor in _PLAIN_TIFF_VENDORS and has_plain_tiles(tiff.pages.first) else None

    is_tiff = signature in _TIFF_SIGNATURES and vendor != "dicom"
    return (_tiff_reader(path, layout_if_plain) if is_tiff else None) or OpenSlideReader(path)


def _identify(path: str) -> tuple[bytes, str | None]:
    with Path(path).open("rb") as file:
        return file.read(4), OpenSlide.detect_format(path)


def _tiff_reader(path: str, layout_of: Callable[[TiffFile], Layout | None]) -> TiffReader | None:
    with ExitStack() as unless_kept:
        tiff = unless_kept.enter_context(TiffFile(path))
        if (layout := layout_of(tiff)) is None:
            return None
        reader = TiffReader(tiff, layout)
        unless_kept.pop_all()
        return reader


def is_plausible(mpp: float) -> bool:
    """Whether a microscope could have this pixel size."""
    return _MIN_MPP <= mpp <= _MAX_MPP


def checked_mpp(given: float) -> float:
    """The pixel size that the user gave, if it is plausible."""
    if not is_plausible(given):
        raise SourceError(f"the cohort gives it {given:g} µm/px, but {_EXPECTED}. Correct its mpp.")
    return given


def _pixel_size(stated: tuple[float, float] | None, given: float | None) -> tuple[float, float]:
    if given is not None:
        return checked_mpp(given), given
    remedy = "Add an mpp column to the cohort, with this slide's µm per pixel."
    if stated is None:
        raise SourceError(f"its header has no pixel size. {remedy}")
    for mpp in stated:
        if not is_plausible(mpp):
            raise SourceError(f"its header gives a pixel size of {mpp:.4g} µm, but {_EXPECTED}. {remedy}")
    return stated
