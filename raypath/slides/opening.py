"""Opens a slide or scan: picks its backend and settles its pixel size, from headers alone."""

import math
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Literal, Self
from xml.etree.ElementTree import ParseError

from openslide import OpenSlideError
from tifffile import TiffFile

from raypath.errors import RunError, SourceError
from raypath.slides.coordinates import Box, Grid, Size, tile_grid
from raypath.slides.czi_reader import CziReader
from raypath.slides.image_reader import ImageReader
from raypath.slides.ndpi_reader import NdpiReader
from raypath.slides.openslide_reader import OpenSlideReader
from raypath.slides.options import Tiling
from raypath.slides.places import Place, located
from raypath.slides.reader import Choice, Contents, Reader, cause_of
from raypath.slides.tiff_header import require_one_colour_plane
from raypath.slides.tiff_layout import Layout, slide_layout, stack_layout
from raypath.slides.tiff_reader import TiffReader
from raypath.slides.tiff_segments import has_plain_tiles

# From a 100× oil objective to a 1× overview. Beyond lie unit errors and print resolutions such as 72 dpi.
_MIN_MPP, _MAX_MPP = 0.07, 16.0
_EXPECTED = f"slides have {_MIN_MPP:g} to {_MAX_MPP:g}"
MAX_SIDE_PX = 2_000_000
_CZI_SIGNATURE = b"ZISR"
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
    """Owns a backend, and any local copy that it reads."""

    backend: Reader
    place: Place | None = field(default=None, kw_only=True)

    @property
    def size_px(self) -> Size:
        return self.backend.levels[0].size_px

    def close(self) -> None:
        self.backend.close()
        if self.place:
            self.place.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass(frozen=True)
class Slide(OpenFile):
    """An open slide, for one thread at a time."""

    mpp_xy: tuple[float, float]
    mpp_source: Literal["header", "cohort"]
    scene: int = 0

    @property
    def scene_count(self) -> int:
        """How many scenes the file holds. Each is opened by itself, and has its own size and coordinates."""
        return self.backend.scene_count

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


def open_slide(path: str, *, mpp: float | None = None, headers_only: bool = False, scene: int = 0) -> Slide:
    """Opens one scene of a slide on a disk or S3. `mpp` overrides the pixel size in its header.

    Raises:
        SourceError: The file is unreadable, is not one brightfield plane, or has no plausible pixel size.
        NeedsCopyError: With `headers_only`, in place of a download.
        RunError: S3 or the local cache failed. Reading pixels may raise it too.
    """
    choice = Choice(scene)
    with opened(path, lambda place: _slide_backend(place, choice), headers_only=headers_only) as (backend, place):
        mpp_xy = _pixel_size(backend.mpp_xy, mpp)
        return Slide(backend, mpp_xy, "header" if mpp is None else "cohort", scene, place=place)


@contextmanager
def opened(path: str, open_backend: Callable[[Place], Reader], *, headers_only: bool) -> Iterator[tuple[Reader, Place]]:
    """Gives the file's backend and place, and closes them only if the block fails."""
    with ExitStack() as on_failure:
        with _faults_of_the_file(), located(path, headers_only=headers_only) as place:
            on_failure.callback(place.close)
            backend = open_backend(place)
            on_failure.callback(backend.close)
        width_px, height_px = backend.levels[0].size_px
        if max(width_px, height_px) > MAX_SIDE_PX:
            raise SourceError(f"it claims {width_px:,} × {height_px:,} px, more than any slide. Export it again.")
        yield backend, place
        on_failure.pop_all()


@contextmanager
def _faults_of_the_file() -> Iterator[None]:
    try:
        yield
    except RunError:
        raise
    except OSError as error:
        raise SourceError(f"it cannot be read ({cause_of(error)}). Check its path and permissions.") from error
    except _HEADER_ERRORS as error:
        raise SourceError(
            f"it cannot be opened as a slide ({error}). If it is damaged or truncated, copy it again; "
            "otherwise convert it to a tiled pyramidal TIFF."
        ) from error


def scan_backend(place: Place, choice: Choice) -> Reader:
    """A backend that knows the file's planes and channels, or else the one that reads it as a slide."""
    if place.signature == _CZI_SIGNATURE:
        return CziReader(place.local_path(), choice)
    is_ndpi = place.path.lower().endswith((".ndpi", ".ndpis")) or (place.is_tiff and place.vendor == "hamamatsu")
    is_plain_tiff = place.is_tiff and not is_ndpi and place.vendor in (*_PLAIN_TIFF_VENDORS, None)
    if is_plain_tiff and (reader := _tiff_reader(place, lambda tiff: stack_layout(tiff, choice))):
        return reader
    choice.scene_among([place.path])
    choice.time_among(1)
    if is_ndpi:
        return NdpiReader(place.local_path())
    return _slide_backend(place, choice) if place.vendor else ImageReader(place.local_path())


def _slide_backend(place: Place, choice: Choice) -> Reader:
    def layout_if_plain(tiff: TiffFile) -> Layout | None:
        layout = stack_layout(tiff, choice) if tiff.is_ome else None
        if layout and layout.contents == Contents():
            return layout
        choice.scene_among([place.path])
        require_one_colour_plane(tiff)
        is_plain = place.vendor in _PLAIN_TIFF_VENDORS and has_plain_tiles(tiff.pages.first)
        return slide_layout(tiff) if is_plain else None

    if place.is_tiff and place.vendor != "dicom":
        if reader := _tiff_reader(place, layout_if_plain):
            return reader
        if place.vendor is None:  # so there is no point in downloading it
            raise ValueError("Unsupported or missing image file")
    return OpenSlideReader(place.local_path())


def _tiff_reader(place: Place, layout_of: Callable[[TiffFile], Layout | None]) -> TiffReader | None:
    with ExitStack() as unless_kept:
        tiff = unless_kept.enter_context(place.open_tiff())
        if (layout := layout_of(tiff)) is None:
            return None
        reader = TiffReader(tiff, layout, place.ranges)
        if place.ranges and not reader.suits_ranges:
            place.prefer_copy()
            if not place.ranges:
                return _tiff_reader(place, layout_of)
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
