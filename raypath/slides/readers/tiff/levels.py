"""Whether one image of a TIFF is a smaller copy of another, and can serve as a level of it."""

import math
from collections.abc import Iterable, Iterator
from itertools import product

import cv2
import numpy as np
from tifffile import TiffPage

from raypath.errors import SourceError
from raypath.slides.coordinates import Box, Level
from raypath.slides.readers.base import Contents, channel_names
from raypath.slides.readers.tiff.images import Page, TiffImage, in_order
from raypath.slides.readers.tiff.reader import SceneLayout, TiffReader
from raypath.slides.regions import read_region

_WINDOW_PX, _MAX_WINDOW_PX, _COMPARED_PX = 128, 2048, 32
_MIN_CORRELATION = 0.8
_MIN_CONTRAST = 0.02  # of a window's mean; anything flatter is glass
_POWERS_OF_TWO = [2**power for power in range(1, 16)]


def nested_levels(image: TiffImage) -> Iterator[TiffImage]:
    """The images in the SubIFDs of its pages."""
    if not image.first.subifds:
        return
    nested: list[Iterable[Page]] = [page.aspage().pages or [] for page in image.every_page]
    for pages in zip(*nested, strict=False):
        yield TiffImage.of(in_order(pages, dict(zip("TZC", image.page_counts, strict=True))))


def join_pyramid(base: TiffImage, image: TiffImage) -> bool:
    """Whether `image` is a smaller copy of `base`. If it is also fit to be a level, it is added to those of `base`.

    The header decides where it marks the image as reduced. Where it does not, a second scene of the same shape can be
    told from a level only by its pixels.
    """
    if not _has_same_samples(base, image) or not 0 < image.size_px[0] < base.size_px[0]:
        return False
    factors = Level.of(image.size_px, base.size_px).downsample
    padded_factors = _padded_factors(base, image)
    is_marked = image.first.is_reduced or image.first.is_subifd or not image.can_be_scene
    if _has_same_shape(base, image) and (is_marked or _looks_alike(base, image, factors)):
        # A padded level may happen to have the size of another: a quarter of 4,608 px padded to 1,536 is a third.
        is_doubtful = _contradicts(base, image, factors) or (padded_factors and factors[0] not in _POWERS_OF_TWO)
        is_true = not is_doubtful or (float(factors[0]).is_integer() and _looks_alike(base, image, factors))
        is_new = all(level.size_px[0] != image.size_px[0] for level in base.levels)
        if is_true and is_new and not _is_thumbnail(base, image):
            base.levels = sorted([*base.levels, image], key=lambda level: -level.size_px[0])
        return True
    return not is_marked and any(_looks_alike(base, image, (factor, factor)) for factor in padded_factors)


def _has_same_samples(base: TiffImage, image: TiffImage) -> bool:
    if image.problem or image.page_counts != base.page_counts:
        return False
    return image.first.samplesperpixel == base.first.samplesperpixel and image.first.dtype == base.first.dtype


def _has_same_shape(base: TiffImage, image: TiffImage) -> bool:
    width_px, height_px = base.size_px
    expected_height_px = height_px * image.size_px[0] / width_px
    return abs(image.size_px[1] - expected_height_px) <= 2 + 2 * height_px / width_px


def _is_thumbnail(base: TiffImage, image: TiffImage) -> bool:
    """Whether an image is one untiled picture. The SubIFD of an untiled scene does not count, since it is a level."""
    is_nested_like_base = image.first.is_subifd and not base.first.is_tiled
    return not image.first.is_tiled and image.page_counts == (1, 1, 1) and not is_nested_like_base


def _padded_factors(base: TiffImage, image: TiffImage) -> list[int]:
    """The powers of two that would give this size if the result were padded to whole tiles, as Philips pads."""
    if not image.first.is_tiled:
        return []
    tile_px = np.array([image.first.tilewidth, image.first.tilelength])
    return [
        factor
        for factor in _POWERS_OF_TWO
        if factor <= min(base.size_px)
        and np.array_equal(np.ceil(np.divide(base.size_px, factor * tile_px)) * tile_px, image.size_px)
    ]


def _contradicts(base: TiffImage, image: TiffImage, factors: tuple[float, float]) -> bool:
    """Whether the pixel sizes give another whole factor than the sizes do. Many writers repeat level 0's."""
    if not (base.mpp_xy and image.mpp_xy and base.mpp_xy[0]):
        return False
    stated = image.mpp_xy[0] / base.mpp_xy[0]
    return round(stated) > 1 and math.isclose(stated, round(stated), rel_tol=1e-4) and round(stated) != factors[0]


def _looks_alike(base: TiffImage, image: TiffImage, factors: tuple[float, float]) -> bool:
    """Whether a window with some contrast matches the same place on the nearest larger level. True if none has any."""
    larger = [level for level in (base, *base.levels) if level.size_px[0] > image.size_px[0]][-1]
    scale = np.divide(factors, Level.of(larger.size_px, base.size_px).downsample)
    size_px = np.minimum(image.size_px, np.divide(base.size_px, factors)).astype(int)
    side_px = max(1, min(_WINDOW_PX, *size_px, int(_MAX_WINDOW_PX / scale.max())))
    for centre in _likely_tissue(image.first, size_px):
        x, y = np.clip(np.subtract(centre, side_px // 2), 0, size_px - side_px).tolist()
        box = (x, y, side_px, side_px)
        try:
            small = _grey_window(image, box)
            large = _grey_window(larger, tuple(np.ceil(np.tile(scale, 2) * box).astype(int).tolist()))
        except SourceError:
            continue  # Reading the tiles will report the damage.
        if max(small.std(), large.std()) > _MIN_CONTRAST * abs(large.mean()):
            covariance = np.mean((small - small.mean()) * (large - large.mean()))
            return bool(covariance > _MIN_CORRELATION * small.std() * large.std())
    return True


def _likely_tissue(page: TiffPage, size_px: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yields points to compare at: the middle of the tile that compressed worst, then points all over the image."""
    if page.is_tiled:
        columns, rows = -(-page.imagewidth // page.tilewidth), -(-page.imagelength // page.tilelength)
        row, column = divmod(int(np.argmax(page.databytecounts[: columns * rows])), columns)
        yield column * page.tilewidth + page.tilewidth // 2, row * page.tilelength + page.tilelength // 2
    for x_share, y_share in product((0.5, 0.3, 0.7, 0.1, 0.9), repeat=2):
        yield int(size_px[0] * x_share), int(size_px[1] * y_share)


def _grey_window(image: TiffImage, box: Box) -> np.ndarray:
    """Reads a box of an image's first page in grey, at the size at which windows are compared."""
    page = image.first
    contents = Contents(channel_names([], page.samplesperpixel), is_brightfield=False, dtype=np.dtype(page.dtype))
    pixels = read_region(TiffReader(page.parent, SceneLayout([[[page]]], contents, None)), 0, 1, box)
    grey = pixels[..., :3].mean(axis=2, dtype=np.float32)
    return cv2.resize(grey, (_COMPARED_PX, _COMPARED_PX), interpolation=cv2.INTER_AREA)
