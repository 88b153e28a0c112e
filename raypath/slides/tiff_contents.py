"""What OME-XML, QPTIFF and ImageJ descriptions say about channels and focal planes."""

import html
import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from raypath.slides.reader import RGB, Contents, channel_names
from raypath.slides.tiff_header import imagej_unit_um, ome_length_um


def describe(
    series: TiffPageSeries,
    planes: Sequence[Sequence[TiffPage | TiffFrame]],
    ome_pixels: Element | None,
    depths_um: list[float] | None,
) -> Contents:
    """Colour is brightfield unless the file calls it fluorescence. So are channels named red, green and blue."""
    page, pages = series.keyframe, planes[0]
    ome_channels = [] if ome_pixels is None else ome_pixels.findall("{*}Channel")
    names = [_qpi_name(each) for each in pages] if page.is_qpi else [each.get("Name", "") for each in ome_channels]
    # A writer may store three or four channels as the samples of one page, and call them colour.
    has_channel_samples = len(pages) == 1 and "C" in series.axes and "S" not in series.axes
    is_colour = page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and not has_channel_samples
    has_alpha = page.samplesperpixel == 2 and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples
    if len(pages) == 1 and is_colour:
        channels: tuple[str, ...] = RGB
    else:
        count = 1 if len(pages) == 1 and has_alpha and not has_channel_samples else len(pages) * page.samplesperpixel
        channels = channel_names(names, count)
    is_fluorescence = any(
        "fluorescence" in (each.get("IlluminationType", "") + each.get("ContrastMethod", "")).lower()
        for each in ome_channels
    )
    is_brightfield = tuple(name.lower() for name in channels) == RGB and not is_fluorescence
    significant_bits = 0 if ome_pixels is None else int(ome_pixels.get("SignificantBits", 0))
    return Contents(
        RGB if is_brightfield else channels,
        is_brightfield,
        np.dtype(page.dtype),
        significant_bits or page.bitspersample,
        len(planes),
        tuple(sorted(depths_um)) if depths_um else None,
    )


def plane_depths_um(tiff: TiffFile, ome_pixels: Element | None, planes: int) -> list[float] | None:
    """Each plane's depth in the file's order: its stated position, or else a multiple of the stated step."""
    if ome_pixels is None:
        step_um = (tiff.imagej_metadata or {}).get("spacing", 0) * (imagej_unit_um(tiff) or 0)
    else:
        # Reversed, so that the first channel and time point have the last word.
        elements = {int(plane.attrib["TheZ"]): plane for plane in reversed(ome_pixels.findall("{*}Plane"))}
        stated = (ome_length_um(elements.get(plane), "PositionZ") for plane in range(planes))
        depths_um = [depth_um for depth_um in stated if depth_um is not None]
        if len(set(depths_um)) == planes:
            return depths_um
        step_um = ome_length_um(ome_pixels, "PhysicalSizeZ")
    return [plane * step_um for plane in range(planes)] if step_um else None


def _qpi_name(page: TiffPage | TiffFrame) -> str:
    description = page.aspage().tags.valueof("ImageDescription", "")
    name = re.search(r"<Biomarker>([^<]+)<", description) or re.search(r"<Name>([^<]+)<", description)
    return html.unescape(name[1].strip()) if name else ""
