"""The images that an OME-TIFF's XML lists."""

import math
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
from tifffile import TiffFile, TiffPage

from raypath.slides.readers.base import TRUNCATED
from raypath.slides.readers.tiff.header import stated_mpp
from raypath.slides.readers.tiff.images import SAVE_AS_OME, TiffImage, in_order


def ome_images(tiff: TiffFile) -> list[TiffImage]:
    """Returns the images with pages in this file, or none if the XML only points to another file's."""
    root = ElementTree.fromstring(tiff.pages.first.description)
    pages = [page.aspage() for page in tiff.pages]
    listed = [(image, pixels) for image in root.findall("{*}Image") for pixels in image.findall("{*}Pixels")]
    with_data = [(image, pixels) for image, pixels in listed if pixels.find("{*}TiffData") is not None]
    names_one_file = len({uuid.text for uuid in root.findall(".//{*}UUID")}) <= 1

    def is_here(run: Element) -> bool:
        uuid = run.find("{*}UUID")
        return uuid is None or names_one_file or uuid.text == root.get("UUID") or uuid.get("FileName") == tiff.filename

    images = []
    for element, pixels in with_data or listed[:1]:
        # An empty TiffData stands for the file's pages in their order.
        every_run = pixels.findall("{*}TiffData") or [Element("TiffData")]
        if runs := list(filter(is_here, every_run)):
            image = _image(pixels, runs, pages)
            image.name = element.get("Name", "")
            if image.problem and len(runs) < len(every_run):
                image.problem = f"its planes are spread over several files. {SAVE_AS_OME}"
            images.append(image)
    return [*images, *_unlisted(images, pages)] if images else []


def _image(pixels: Element, runs: list[Element], pages: list[TiffPage]) -> TiffImage:
    """Builds an image from its Pixels element and the TiffData elements that say which pages hold it."""
    first = pages[min(int(runs[0].get("IFD", 0)), len(pages) - 1)]
    sizes = {axis: int(pixels.get(f"Size{axis}", 1)) for axis in reversed(pixels.get("DimensionOrder", "XYCZT")[2:])}
    sizes["C"] = max(1, sizes["C"] // first.samplesperpixel)
    count = math.prod(sizes.values())
    stored: dict[int, TiffPage] = {}
    for run in runs:
        start = int(np.ravel_multi_index([int(run.get(f"First{axis}", 0)) for axis in sizes], tuple(sizes.values())))
        length = int(run.get("PlaneCount", run.get("NumPlanes", 1 if "IFD" in run.attrib else count)))
        ifd = int(run.get("IFD", 0))
        stored.update(zip(range(start, count), pages[ifd : ifd + length], strict=False))

    channels = pixels.findall("{*}Channel")
    image = TiffImage(first, [[[first]]], "", stated_mpp(first, pixels), ome_pixels=pixels, is_palette_a_tint=True)
    image.has_channel_samples = sizes["C"] == 1 and len(channels) == first.samplesperpixel > 1
    image.is_fluorescence = any(
        "fluorescence" in (channel.get("IlluminationType", "") + channel.get("ContrastMethod", "")).lower()
        for channel in channels
    )
    if len(stored) == count and all(page.shape == first.shape for page in stored.values()):
        image.pages = in_order([stored[index] for index in range(count)], sizes)
    else:
        image.problem = f"{TRUNCATED} If its planes are in several files, save them as one OME-TIFF."
    return image


def _unlisted(images: list[TiffImage], pages: list[TiffPage]) -> list[TiffImage]:
    """Returns the pages that the XML does not mention, as possible levels. Some writers append a pyramid so."""
    listed = {page.offset for image in images for page in image.every_page}
    others = [TiffImage.of([[[page]]]) for page in pages if page.offset not in listed]
    for image in others:
        image.can_be_scene = False
    return others
