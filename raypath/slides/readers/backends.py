"""Chooses the reader for a file, for slides and scans alike."""

from contextlib import ExitStack, closing, suppress

import numpy as np
from openslide import OpenSlideError

from raypath.errors import SourceError
from raypath.slides.readers.base import ONE_PLANE_ONLY, Choice, Contents, Reader
from raypath.slides.readers.czi_reader import CziReader
from raypath.slides.readers.image_reader import picture_reader
from raypath.slides.readers.ndpi_reader import NdpiReader, ndpi_contents
from raypath.slides.readers.openslide_reader import OpenSlideReader
from raypath.slides.readers.pictures import decoding_errors, load_picture
from raypath.slides.readers.places import Place
from raypath.slides.readers.tiff.backends import tiff_backend

_CZI_SIGNATURE = b"ZISR"


def open_backend(place: Place, choice: Choice) -> Reader:
    """Opens the reader that gives the file's scenes, planes, channels and levels."""
    if place.signature == _CZI_SIGNATURE:
        return CziReader(place.local_path(), choice)
    if place.is_tiff and place.vendor != "dicom" and not _is_ndpi(place):
        return tiff_backend(place, choice)
    choice.require_first()
    if _is_ndpi(place) or place.path.lower().endswith(".ndpis"):
        return NdpiReader(place.local_path())
    if place.vendor:
        return OpenSlideReader(place.local_path())
    with decoding_errors():
        return picture_reader(place, load_picture(place.local_path(), place.signature))


def slide_backend(place: Place, choice: Choice) -> Reader:
    """Opens the reader for a slide, and refuses a file that is not one brightfield plane.

    An NDPI or CZI that OpenSlide can open is judged as any file is, but its pixels come from OpenSlide. Masks, stored
    bags and other tools' features rely on its levels, and on how it lays a CZI's scenes on one glass.
    """
    if _is_ndpi(place):
        choice.require_first()
        with place.header_path() as header:
            _require_slide(ndpi_contents(header))
        return OpenSlideReader(place.local_path())
    with ExitStack() as unless_kept:
        backend = unless_kept.enter_context(closing(open_backend(place, choice)))
        _require_slide(backend.contents)
        # OpenSlide keeps the upper byte of 16 bits, in which a 12-bit scan is nearly black.
        if backend.name == "czi" and backend.contents.bit_depth == 8 * backend.contents.dtype.itemsize:
            with suppress(OpenSlideError):
                whole_glass = OpenSlideReader(place.local_path())
                choice.require_first()
                return whole_glass
        unless_kept.pop_all()
        return backend


def _is_ndpi(place: Place) -> bool:
    if not place.is_tiff:
        return False
    return place.vendor == "hamamatsu" or (place.vendor is None and place.path.lower().endswith(".ndpi"))


def _require_slide(contents: Contents) -> None:
    if contents.planes > 1:
        raise SourceError(f"it holds {contents.planes} focal planes. {ONE_PLANE_ONLY}")
    if not contents.is_brightfield:
        raise SourceError(
            f"its pixels are not 8-bit colour: it is grey or fluorescence (channels: {', '.join(contents.channels)}). "
            f"{ONE_PLANE_ONLY}"
        )
    if contents.dtype not in (np.uint8, np.uint16):
        raise SourceError(
            f"its pixels are not 8-bit colour but {contents.dtype}, with no known white. {ONE_PLANE_ONLY}"
        )
