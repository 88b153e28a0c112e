"""The images in a TIFF: which pages are the time points, focal planes and channels of each."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import TiffFile, TiffFrame, TiffPage, TiffPageSeries

from raypath.slides.coordinates import Size
from raypath.slides.readers.base import TRUNCATED
from raypath.slides.readers.tiff.header import stated_mpp

Page = TiffPage | TiffFrame
Pages = Sequence[Sequence[Sequence[Page]]]

SAVE_AS_OME = "Save it as one OME-TIFF file with only Z, C and T axes."

_QPI_IMAGE_TYPE = re.compile(r"<ImageType>([^<]*)<")
_APERIO_PHOTOGRAPH = re.compile(r"^(label|macro) ", re.MULTILINE)
_MAX_NAME_LENGTH = 80  # A longer description is a header, not a name.


@dataclass(eq=False)
class TiffImage:
    """Pages of one size that belong together: a scene, a level of one, or a photograph of the slide."""

    first: TiffPage
    pages: Pages  # by time, plane and channel; a page may hold several channels
    name: str
    mpp_xy: tuple[float, float] | None
    levels: list["TiffImage"] = field(default_factory=list)  # the smaller ones, largest first
    ome_pixels: Element | None = None
    is_fluorescence: bool = False
    has_channel_samples: bool = False  # the header calls the samples of a page channels, not colours
    is_palette_a_tint: bool = False  # for display only, so that the values are intensities
    can_be_scene: bool = True
    problem: str = ""  # why it cannot be read, which matters only if it is asked for

    @classmethod
    def of(cls, pages: Pages) -> "TiffImage":
        """Builds an image of these pages, with the name and pixel size that the first page's tags give."""
        first = pages[0][0][0].aspage()
        return cls(first, pages, _page_name(first), stated_mpp(first))

    @property
    def size_px(self) -> Size:
        return self.first.imagewidth, self.first.imagelength

    @property
    def area_px(self) -> int:
        return math.prod(self.size_px)

    @property
    def every_page(self) -> list[Page]:
        return [page for time in self.pages for plane in time for page in plane]

    @property
    def page_counts(self) -> tuple[int, int, int]:
        """The numbers of time points, planes and channels."""
        return len(self.pages), len(self.pages[0]), len(self.pages[0][0])


def plain_images(tiff: TiffFile) -> list[TiffImage]:
    """The images of a file that has no XML to list them."""
    first = tiff.pages.first
    is_aperio = first.description.startswith("Aperio") and first.is_tiled
    if is_aperio or first.is_qpi:
        # Both hold one scene. Its pages of one size are planes for Aperio, and channels in QPTIFF.
        images = [TiffImage.of([[[page] for page in alike] if is_aperio else [alike]]) for alike in _alike_pages(tiff)]
        for image in images[1:]:
            image.can_be_scene = False
        return images
    claims_more_pages = (tiff.imagej_metadata or {}).get("images", 1) > first.samplesperpixel
    if first.is_shaped or claims_more_pages or len(groups := _alike_pages(tiff)) < len(tiff.pages):
        every_series = (level for series in tiff.series for level in series.levels)
        images = [_series_image(series) for series in every_series if not series.keyframe.is_subifd]
    else:
        images = [TiffImage.of([[alike]]) for alike in groups]
    for image in images:
        image.is_palette_a_tint = tiff.is_imagej
    return images


def in_order(pages: Sequence[Page], sizes: dict[str, int]) -> Pages:
    """Nests pages by time, plane and channel. `sizes` has the axes along which they are stored, slowest first."""
    sizes = sizes | {axis: 1 for axis in "TZC" if axis not in sizes}
    indices = np.arange(len(pages)).reshape(*sizes.values()).transpose([list(sizes).index(axis) for axis in "TZC"])
    return [[[pages[index] for index in plane] for plane in time] for time in indices]


def _alike_pages(tiff: TiffFile) -> list[list[TiffPage]]:
    """Groups the pages that have the same shape, type and tiling and, in QPTIFF and SVS, the same name."""
    groups = defaultdict(list)
    for page in (entry.aspage() for entry in tiff.pages):
        kind = _page_name(page) if tiff.is_qpi or tiff.is_svs else ""
        groups[page.shape, page.dtype, page.is_tiled, kind].append(page)
    return list(groups.values())


def _page_name(page: TiffPage) -> str:
    if stated := _QPI_IMAGE_TYPE.search(page.description) or _APERIO_PHOTOGRAPH.search(page.description):
        return stated[1]
    is_name = len(page.description) <= _MAX_NAME_LENGTH and not page.description.startswith(("Aperio", "ImageJ=", "{"))
    return str(page.tags.valueof("PageName", page.description if is_name else ""))


def _series_image(series: TiffPageSeries) -> TiffImage:
    """Builds an image from a tifffile series, which has the axes that ImageJ, tifffile or a microscope stated."""
    image = TiffImage.of([[[series.keyframe]]])
    image.name = series.name or image.name
    pages = [page for page in series if page is not None]
    if series.is_truncated:
        image.problem = f"it keeps several planes in one page. {SAVE_AS_OME}"
    elif len(pages) * series.keyframe.size != series.size or any(page.parent is not series.parent for page in pages):
        image.problem = f"{TRUNCATED} If its planes are in several files, save them as one OME-TIFF."
    else:
        # The leading axes count pages, and the rest lie within a page.
        leading = next(count for count in range(series.ndim) if math.prod(series.shape[:count]) == len(pages))
        sizes = {axis: size for axis, size in zip(series.axes, series.shape[:leading], strict=False) if size > 1}
        if set(sizes) - set("TZC") or set(series.axes[leading:]) & set("TZ"):
            image.problem = (
                f"it holds {series.size // image.area_px // series.keyframe.shaped[-1]} focal planes, channels or "
                "scenes, and does not say which of its images are focal planes and which channels. "
                f"{SAVE_AS_OME} If it is one already, it may be truncated: copy it again."
            )
        else:
            image.pages = in_order(pages, sizes)
            image.has_channel_samples = len(pages) == 1 and "C" in series.axes and "S" not in series.axes
    return image
