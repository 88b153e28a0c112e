"""Which of a TIFF's images are scenes, which are their levels, and which are photographs of the slide."""

import math
import re

from tifffile import TiffFile

from raypath.errors import SourceError
from raypath.slides.readers.base import TRUNCATED, is_plausible
from raypath.slides.readers.tiff.header import ome_length_um
from raypath.slides.readers.tiff.images import TiffImage, plain_images
from raypath.slides.readers.tiff.leica import read_leica
from raypath.slides.readers.tiff.levels import join_pyramid, nested_levels
from raypath.slides.readers.tiff.ome import ome_images

_PHOTOGRAPH_WORD = re.compile(r"(?<![a-z])(label|macro|thumbnail|overview|(?:slide)?preview)(?![a-z])")
# Such as "macro mask image", "Thumbnail_1" or, after the file's name, "a.vsi - overview".
_PHOTOGRAPH_NAME = re.compile(rf"(.* - )?(slide[ _])?{_PHOTOGRAPH_WORD.pattern}([ _]mask)?[ _]?(image)?[ _]?\d*")
_MAX_PHOTOGRAPH_SHARE = 0.1  # of the largest image's pixels


def scenes_of(tiff: TiffFile) -> list[TiffImage]:
    """Each scene with its levels, in the file's order."""
    _require_every_page(tiff)
    if tiff.is_scn:
        return read_leica(tiff).regions
    images = (ome_images(tiff) if tiff.is_ome else []) or plain_images(tiff)
    candidates = [image for image in images if image.can_be_scene]
    unnamed = [image for image in candidates if not _PHOTOGRAPH_NAME.fullmatch(image.name.lower())]
    main = max(unnamed or candidates, key=lambda image: image.area_px)

    # Bio-Formats and libvips can store a pyramid as one image after another.
    pyramids: list[TiffImage] = []
    for image in images:
        bases = [] if image is main or _is_named_photograph(image, main) else _possible_bases(pyramids, main)
        if not any(join_pyramid(base, image) for base in bases):
            for level in nested_levels(image):
                join_pyramid(image, level)
            pyramids.append(image)
    return [image for image in pyramids if image is main or _is_scene(image, main)]


def _require_every_page(tiff: TiffFile) -> None:
    """Refuses a file whose chain of pages is cut off. tifffile would give the pages before the break as all."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise SourceError(TRUNCATED)


def _possible_bases(pyramids: list[TiffImage], main: TiffImage) -> list[TiffImage]:
    """Returns the images that the next image could be a level of.

    Levels follow their image, though a thumbnail or a label may lie in between.
    """
    bases = [image for image in pyramids if image.can_be_scene and (image.first.is_tiled or not main.first.is_tiled)]
    return bases[-1:] + [image for image in bases[:-1] if image is main]


def _is_named_photograph(image: TiffImage, main: TiffImage) -> bool:
    """Whether an image's name shows it to be a photograph of the slide, such as its label."""
    if _PHOTOGRAPH_NAME.fullmatch(image.name.lower()):
        return True
    # A scene may be called "Ki-67 double label".
    if _is_scanned_like(image, main):
        return False
    # Bio-Formats starts every name with the file's, so a word that the main image has too says nothing.
    words = set(_PHOTOGRAPH_WORD.findall(image.name.lower()))
    return bool(words - set(_PHOTOGRAPH_WORD.findall(main.name.lower())))


def _is_scanned_like(image: TiffImage, main: TiffImage) -> bool:
    """Whether an image is tiled, and OME-XML gives it the main image's pixel size."""
    if not image.first.is_tiled or ome_length_um(image.ome_pixels, "PhysicalSizeX") is None:
        return False
    return bool(image.mpp_xy and main.mpp_xy and math.isclose(image.mpp_xy[0], main.mpp_xy[0], rel_tol=0.01))


def _is_scene(image: TiffImage, main: TiffImage) -> bool:
    """Whether an image beside the main image is scanned tissue, and no level, mask or photograph."""
    if not image.can_be_scene or image.first.is_reduced or image.first.is_mask or _is_named_photograph(image, main):
        return False
    # What is left has no name to go by. A photograph has no microscope's pixel size, and is small or not tiled.
    is_stored_as_photograph = main.first.is_tiled and not image.first.is_tiled
    if is_stored_as_photograph and image.ome_pixels is None:
        return False  # Resolution tags are often copied to every page.
    is_small = image.area_px < _MAX_PHOTOGRAPH_SHARE * main.area_px
    return _has_scale(image) or not (is_stored_as_photograph or (is_small and _has_scale(main)))


def _has_scale(image: TiffImage) -> bool:
    return image.mpp_xy is not None and all(map(is_plausible, image.mpp_xy))
