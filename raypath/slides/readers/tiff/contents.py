"""What OME-XML, QPTIFF and ImageJ descriptions say about channels and focal planes."""

import html
import re
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffFile

from raypath.slides.readers.base import RGB, Contents, channel_names
from raypath.slides.readers.tiff.header import imagej_unit_um, ome_length_um
from raypath.slides.readers.tiff.images import Page, TiffImage

_COLOUR_OF_NAME = {name: colour for colour in RGB for name in (colour, colour[0])}
_COLOUR_OF_RGB = {0xFF0000: "red", 0x00FF00: "green", 0x0000FF: "blue"}
_BRIGHTFIELD_MARKS = {
    "IlluminationType": "transmitted",
    "ContrastMethod": "brightfield",
    "AcquisitionMode": "brightfield",
}


def describe(image: TiffImage, depths_um: list[float] | None) -> tuple[Contents, list[int] | None]:
    """Returns an image's channels and planes, and the positions of red, green and blue if they are out of order.

    Colour is brightfield unless the file calls it fluorescence. So are channels that it calls red, green and blue.
    """
    page, ome_pixels = image.first, image.ome_pixels
    ome_channels = [] if ome_pixels is None else ome_pixels.findall("{*}Channel")
    channels = _channels(image, ome_channels)
    colours = [_COLOUR_OF_NAME.get(name.strip().lower(), "") for name in channels]
    if not all(colours) and len(ome_channels) == len(channels):
        colours = list(map(_brightfield_colour, ome_channels))
    is_brightfield = sorted(colours) == sorted(RGB) and not image.is_fluorescence
    significant_bits = 0 if ome_pixels is None else int(ome_pixels.get("SignificantBits", 0))
    contents = Contents(
        RGB if is_brightfield else channels,
        is_brightfield,
        np.dtype(page.dtype),
        significant_bits or page.bitspersample,
        image.page_counts[1],
        tuple(sorted(depths_um)) if depths_um else None,
    )
    is_reordered = is_brightfield and tuple(colours) != RGB
    return contents, [colours.index(colour) for colour in RGB] if is_reordered else None


def _channels(image: TiffImage, ome_channels: list[Element]) -> tuple[str, ...]:
    """Returns the names of an image's channels."""
    page, pages = image.first, image.pages[0][0]
    names = list(map(_qpi_name, pages)) if page.is_qpi else [channel.get("Name", "") for channel in ome_channels]
    if len(pages) > 1:
        return channel_names(names, len(pages) * page.samplesperpixel)
    # A writer may store three or four channels as the samples of one page, and call them colour. Three bytes with no
    # names of their own are colour all the same.
    is_unnamed_rgb = page.samplesperpixel == 3 and page.dtype == np.uint8 and not any(names)
    if page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR) and (is_unnamed_rgb or not image.has_channel_samples):
        return RGB
    has_alpha = page.samplesperpixel == 2 and EXTRASAMPLE.UNSPECIFIED not in page.extrasamples
    return channel_names(names, 1 if has_alpha and not image.has_channel_samples else page.samplesperpixel)


def _brightfield_colour(channel: Element) -> str:
    """The colour in which a channel of transmitted light is shown. Fluorescence is shown in the same colours."""
    if not any(channel.get(key, "").lower() == mark for key, mark in _BRIGHTFIELD_MARKS.items()):
        return ""
    signed_rgba = int(channel.get("Color", -1))
    return _COLOUR_OF_RGB.get(signed_rgba >> 8 & 0xFFFFFF, "")


def plane_depths_um(tiff: TiffFile, ome_pixels: Element | None, planes: int) -> list[float] | None:
    """Each plane's depth in the file's order: its stated position, or else a multiple of the stated step."""
    if ome_pixels is None:
        step_um = (tiff.imagej_metadata or {}).get("spacing", 0) * (imagej_unit_um(tiff) or 0)
    else:
        # Reversed, so that the positions of the first channel and time point overwrite the others.
        elements = {int(plane.attrib["TheZ"]): plane for plane in reversed(ome_pixels.findall("{*}Plane"))}
        stated = (ome_length_um(elements.get(plane), "PositionZ") for plane in range(planes))
        depths_um = [depth_um for depth_um in stated if depth_um is not None]
        if len(set(depths_um)) == planes:
            return depths_um
        step_um = ome_length_um(ome_pixels, "PhysicalSizeZ")
    return [plane * step_um for plane in range(planes)] if step_um else None


def _qpi_name(page: Page) -> str:
    """Returns the name of a QPTIFF page's channel: its biomarker, or else its filter."""
    description = page.aspage().tags.valueof("ImageDescription", "")
    name = re.search(r"<Biomarker>([^<]+)<", description) or re.search(r"<Name>([^<]+)<", description)
    return html.unescape(name[1].strip()) if name else ""
