"""The scanned regions that a Leica SCN's XML lists."""

from collections import defaultdict
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from tifffile import TiffFile

from raypath.slides.readers.tiff.images import TiffImage, in_order

_MAX_SCALE_DIFFERENCE = 0.02  # between regions that OpenSlide joins


@dataclass(frozen=True)
class LeicaSlide:
    """The regions, without the overview that spans the whole glass."""

    regions: list[TiffImage]
    is_one_picture: bool  # OpenSlide can lay the brightfield regions on the glass; otherwise each region is a scene


def read_leica(tiff: TiffFile) -> LeicaSlide:
    """Reads the regions from the XML in the first page's description."""
    collection = ElementTree.fromstring(tiff.pages.first.description).findall("{*}collection")[0]
    images = collection.findall("{*}image")
    overviews = [image for image in images if _view_nm(image) == _size(collection)]
    scanned = [image for image in images if image not in overviews]
    regions = [_region(tiff, element) for element in scanned or overviews]
    if not scanned or max(regions, key=lambda region: region.area_px).is_fluorescence:
        return LeicaSlide(regions, is_one_picture=False)
    objectives = {element.findtext(".//{*}objective") for element in scanned if not _is_fluorescence(element)}
    has_one_overview = sum(not _is_fluorescence(image) for image in overviews) <= 1
    brightfield = [region for region in regions if not region.is_fluorescence]
    return LeicaSlide(regions, len(objectives) == 1 and has_one_overview and _are_alike_planes(brightfield))


def _are_alike_planes(regions: list[TiffImage]) -> bool:
    """Whether the regions are single planes with the same number of levels and nearly the same pixel size."""
    scales = [region.mpp_xy[0] for region in regions if region.mpp_xy]
    return (
        all(region.page_counts == (1, 1, 1) for region in regions)
        and len({len(region.levels) for region in regions}) == 1
        and max(scales) <= (1 + _MAX_SCALE_DIFFERENCE) * min(scales)
    )


def _region(tiff: TiffFile, element: Element) -> TiffImage:
    ifds: dict[int, dict[tuple[int, int], int]] = defaultdict(dict)
    for dimension in element.findall("{*}pixels/{*}dimension"):
        level, plane, channel = (int(dimension.get(axis, 0)) for axis in "rzc")
        ifds[level][plane, channel] = int(dimension.attrib["ifd"])
    levels = []
    for level_ifds in ifds.values():
        pages = [tiff.pages[ifd].aspage() for _, ifd in sorted(level_ifds.items())]
        planes = len({plane for plane, _ in level_ifds})
        levels.append(TiffImage.of(in_order(pages, {"Z": planes, "C": len(pages) // planes})))
    region, *smaller = sorted(levels, key=lambda level: -level.area_px)
    region.levels = smaller
    region.name, region.is_fluorescence = element.get("name", ""), _is_fluorescence(element)
    width_nm, height_nm = _view_nm(element)
    region.mpp_xy = width_nm / region.size_px[0] / 1000, height_nm / region.size_px[1] / 1000
    return region


def _is_fluorescence(image: Element) -> bool:
    return image.findtext(".//{*}illuminationSource", "brightfield") != "brightfield"


def _view_nm(image: Element) -> tuple[int, int]:
    return _size(image.findall("{*}view")[0])


def _size(element: Element) -> tuple[int, int]:
    return int(element.attrib["sizeX"]), int(element.attrib["sizeY"])
