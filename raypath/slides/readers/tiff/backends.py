"""Picks the backend for a TIFF: its own tiles where they can be decoded, and otherwise libvips or OpenSlide."""

from contextlib import ExitStack
from typing import BinaryIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffFile

from raypath.errors import SourceError
from raypath.slides.readers.base import ONE_PLANE_ONLY, Choice, Reader
from raypath.slides.readers.image_reader import ImageReader, copy_of_strips, picture_reader
from raypath.slides.readers.openslide_reader import OpenSlideReader
from raypath.slides.readers.pictures import decoding_errors, load_tiff_page, write_raw
from raypath.slides.readers.places import Place
from raypath.slides.readers.raw_copies import MAX_PIXELS_IN_MEMORY, RawCopy
from raypath.slides.readers.tiff.colours import LIBTIFF_LOSSLESS, SAVE_AS_RGB, has_plain_samples
from raypath.slides.readers.tiff.images import TiffImage
from raypath.slides.readers.tiff.layout import chosen_scene, layout_of
from raypath.slides.readers.tiff.leica import read_leica
from raypath.slides.readers.tiff.reader import SceneLayout, TiffReader
from raypath.slides.readers.tiff.segments import has_huge_strips, is_raw

# Other vendors' TIFFs overlap or offset their tiles in ways that only OpenSlide knows.
_PLAIN_VENDORS = ("aperio", "generic-tiff", "leica", None)
_LIBTIFF_FOR_ANY_COLOUR = (COMPRESSION.JPEG, COMPRESSION.CCITTRLE, COMPRESSION.CCITTFAX3, COMPRESSION.CCITTFAX4)


def tiff_backend(place: Place, choice: Choice) -> Reader:
    """Opens the reader for any TIFF but an NDPI. Only a tiled TIFF is read from S3 in place."""
    with ExitStack() as unless_kept:
        tiff = unless_kept.enter_context(place.open_tiff())
        if place.vendor not in _PLAIN_VENDORS:
            _require_one_colour_plane(tiff)
            return _through_openslide(place, choice)
        if place.vendor == "leica" and read_leica(tiff).is_one_picture:
            return _through_openslide(place, choice)
        scene, scene_count = chosen_scene(tiff, choice)
        if not has_plain_samples(scene):
            return _in_another_colour_space(place, choice, scene, scene_count)

        layout = layout_of(scene, choice, scene_count)
        if not scene.first.is_tiled and place.ranges:
            place.prefer_copy()
            if not place.ranges:
                return tiff_backend(place, choice)
        is_large = scene.area_px > MAX_PIXELS_IN_MEMORY
        is_in_strips = not scene.first.is_tiled and not is_raw(scene.first)
        # Stacks and fluorescence are read a few boxes at a time, which does not repay a copy.
        needs_copy = is_large and is_in_strips and layout.contents.is_brightfield and layout.contents.planes == 1
        if (needs_copy or has_huge_strips(scene.first)) and _suits_libvips(scene, layout):
            return _through_libvips(place, scene, layout)
        reader = TiffReader(tiff, layout, place.ranges)
        unless_kept.pop_all()
        if needs_copy:
            return copy_of_strips(place, layout.pages[0][0][0].offset, reader, scene.first.rowsperstrip)
        return reader


def _through_openslide(place: Place, choice: Choice) -> Reader:
    choice.require_first()
    return OpenSlideReader(place.local_path())


def _require_one_colour_plane(tiff: TiffFile) -> None:
    """Refuses stacks and grey images, of which OpenSlide would silently show the first plane in colour."""
    pages = [page.aspage() for page in tiff.pages]
    largest = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    planes = sum(page.imagedepth for page in pages if page.shape == largest.shape)
    if planes > 1:
        raise SourceError(f"it holds {planes} focal planes or channels. {ONE_PLANE_ONLY}")
    if largest.dtype != "uint8" or largest.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        raise SourceError(f"its pixels are not 8-bit colour. {ONE_PLANE_ONLY}")


def _in_another_colour_space(place: Place, choice: Choice, scene: TiffImage, scene_count: int) -> Reader:
    """Opens a reader for a scene in a palette, CMYK, YCbCr outside JPEG or the like, or refuses it."""
    page = scene.first
    name = getattr(page.photometric, "name", page.photometric)
    refusal = f"its colour space, {name}, cannot be read as it is stored"
    is_readable = scene.page_counts == (1, 1, 1) and page.compression in (*LIBTIFF_LOSSLESS, *_LIBTIFF_FOR_ANY_COLOUR)
    if page.photometric == PHOTOMETRIC.YCBCR:
        # libvips would pass it off as RGB. OpenSlide converts it, in the compressed tiles of a file's first image.
        is_first_and_only = page.index == 0 and scene_count == 1
        if is_readable and place.vendor and is_first_and_only and page.compression != COMPRESSION.NONE:
            backend = _through_openslide(place, choice)
            backend.mpp_xy = scene.mpp_xy
            return backend
        is_readable = False
    if not is_readable:
        raise SourceError(f"{refusal}. {SAVE_AS_RGB}")
    choice.time_among(1)
    with decoding_errors(refusal):
        reader = picture_reader(place, load_tiff_page(place.local_path(), page.index), page.offset)
    reader.mpp_xy, reader.scene_count = scene.mpp_xy, scene_count
    return reader


def _suits_libvips(scene: TiffImage, layout: SceneLayout) -> bool:
    """Whether libvips gives the samples as they are. It also decodes a strip row by row, however large."""
    page = scene.first
    is_one_page = scene.page_counts == (1, 1, 1) and page.planarconfig == PLANARCONFIG.CONTIG
    is_plain = page.dtype in (np.uint8, np.uint16) and page.bitspersample in (8, 16) and not layout.channel_order
    if not (is_one_page and is_plain) or page.photometric == PHOTOMETRIC.PALETTE:
        return False
    if has_huge_strips(page):
        return page.compression in (*LIBTIFF_LOSSLESS, COMPRESSION.JPEG)
    return page.compression in LIBTIFF_LOSSLESS and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples


def _through_libvips(place: Place, scene: TiffImage, layout: SceneLayout) -> Reader:
    page = scene.first
    index = page.index
    shape = (page.imagelength, page.imagewidth, page.samplesperpixel)

    def write(file: BinaryIO) -> None:
        with decoding_errors():
            write_raw(load_tiff_page(place.local_path(), index), file)

    pixels = RawCopy(place, page.offset, shape, layout.contents.dtype, write)
    return ImageReader(pixels, layout.contents, layout.mpp_xy, page.iccprofile, layout.scene_count)
