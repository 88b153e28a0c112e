"""Which page of a TIFF holds each level, focal plane and channel."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from raypath.errors import SourceError
from raypath.slides.reader import TRUNCATED, Choice, Contents
from raypath.slides.tiff_contents import describe, plane_depths_um
from raypath.slides.tiff_header import pyramid_pages, stated_mpp

Page = TiffPage | TiffFrame

_NOT_A_SCENE = re.compile(r"(label|macro|thumbnail|overview)( image)?", re.IGNORECASE)
_SAVE_AS_OME = "Save it as one OME-TIFF file with only Z, C and T axes."


@dataclass(frozen=True)
class Layout:
    """One scene at one time."""

    pages: Sequence[Sequence[Sequence[Page]]]  # by level, plane and channel; a page may hold several channels
    contents: Contents
    mpp_xy: tuple[float, float] | None
    scene_count: int = 1


def slide_layout(tiff: TiffFile) -> Layout:
    """The first image and its reductions."""
    mpp_xy = stated_mpp(tiff.pages.first, next(iter(_ome_pixels(tiff)), None))
    return Layout([[[page]] for page in pyramid_pages(tiff)], Contents(), mpp_xy)


def stack_layout(tiff: TiffFile, choice: Choice) -> Layout | None:
    """Every plane and channel. None leaves a single picture in an unusual colour space to another backend."""
    _require_every_page(tiff)
    scenes = _scenes(tiff)
    index = scenes[choice.scene_among([_summary(tiff.series[index]) for index in scenes])]
    series = tiff.series[index]
    levels = [_pages_by_plane(level, choice) for level in series.levels]
    if not _has_plain_samples(series):
        if len(series) == len(scenes) == 1:
            return None
        raise SourceError(f"its colour space or compression cannot be read. {_SAVE_AS_OME}")
    if len(series) == 1 and index == 0 and series.kind != "ome":
        levels = [[[page]] for page in pyramid_pages(tiff)]
    ome_pixels = _ome_pixels(tiff)[index] if series.kind == "ome" else None
    depths_um = plane_depths_um(tiff, ome_pixels, len(levels[0]))
    order = np.argsort(depths_um or range(len(levels[0])))
    return Layout(
        [[level[plane] for plane in order] for level in levels],
        describe(series, levels[0], ome_pixels, depths_um),
        stated_mpp(series.keyframe, ome_pixels),
        len(scenes),
    )


def _require_every_page(tiff: TiffFile) -> None:
    """Where the chain of pages leaves the file, tifffile gives those before the break, as if they were all."""
    tiff.filehandle.seek(tiff.pages.next_page_offset or 0)
    if tiff.filehandle.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
        raise SourceError(TRUNCATED)


def _ome_pixels(tiff: TiffFile) -> list[Element]:
    if not tiff.is_ome:
        return []
    every = ElementTree.fromstring(tiff.pages.first.description).findall(".//{*}Pixels")
    return [pixels for pixels in every if pixels.find("{*}TiffData") is not None] or every


def _scenes(tiff: TiffFile) -> list[int]:
    """The series that are neither reductions nor photographs. Only OME-XML tells a small scene from those."""
    first = tiff.pages.first
    is_slide = not tiff.is_ome and (first.is_tiled or first.is_svs or first.is_qpi)
    return [
        index
        for index, series in enumerate(tiff.series)
        if not _NOT_A_SCENE.fullmatch(series.name)
        and not (index and (series.keyframe.is_reduced or (is_slide and series.keyframe.size < first.size)))
    ]


def _summary(series: TiffPageSeries) -> str:
    return f"{series.name} {series.keyframe.imagewidth:,} × {series.keyframe.imagelength:,} px".strip()


def _has_plain_samples(series: TiffPageSeries) -> bool:
    page = series.keyframe
    if page.compression not in TIFF.DECOMPRESSORS or np.dtype(page.dtype).kind not in "uif":
        return False
    if page.photometric == PHOTOMETRIC.PALETTE:
        return series.kind in ("ome", "imagej")  # There a palette only tints the intensities for display.
    if page.photometric == PHOTOMETRIC.YCBCR:
        return page.compression in (COMPRESSION.JPEG, COMPRESSION.APERIO_JP2000_YCBC) and page.shaped[0] == 1
    return page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB)


def _pages_by_plane(series: TiffPageSeries, choice: Choice) -> list[list[Page]]:
    pages = [page for page in series if page is not None]
    if any(page.parent is not series.parent for page in pages):
        raise SourceError(f"its planes are spread over several files. {_SAVE_AS_OME}")
    if series.is_truncated or series.keyframe.imagedepth > 1:
        raise SourceError(f"it keeps several planes in one page. {_SAVE_AS_OME}")
    if len(pages) * series.keyframe.size != series.size:
        raise SourceError(f"{TRUNCATED} If its planes are in several files, save them as one OME-TIFF.")
    # The leading axes count pages, and the rest lie within a page.
    leading = next(count for count in range(series.ndim) if math.prod(series.shape[:count]) == len(pages))
    sizes = {axis: size for axis, size in zip(series.axes, series.shape[:leading], strict=False) if size > 1}
    if set(sizes) - set("TZC") or set(series.axes[leading:]) & set("TZ"):
        raise SourceError(
            "it does not say which of its images are focal planes and which channels. "
            f"{_SAVE_AS_OME} If it is one already, it may be truncated: copy it again."
        )
    sizes |= {axis: 1 for axis in "TZC" if axis not in sizes}
    indices = np.arange(len(pages)).reshape(*sizes.values()).transpose([list(sizes).index(axis) for axis in "TZC"])
    return [[pages[index] for index in plane] for plane in indices[choice.time_among(sizes["T"])]]
