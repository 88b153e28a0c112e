"""What a TIFF's tags say about its pyramid, pixel size and planes."""

import re
from xml.etree import ElementTree

from tifffile import PHOTOMETRIC, RESUNIT, TiffFile, TiffPage

from raypath.errors import SourceError

ONE_PLANE_ONLY = (
    "Export one brightfield plane as an RGB pyramidal TIFF, or use kind: scans, "
    "which reads stacks and fluorescence from NDPI, CZI, OME-TIFF and QPTIFF."
)

_UM_PER_RESOLUTION_UNIT: dict[int, int] = {RESUNIT.INCH: 25_400, RESUNIT.CENTIMETER: 10_000, RESUNIT.MILLIMETER: 1_000}
_UM_PER_UNIT = {"nm": 1e-3, "µm": 1, "μm": 1, "um": 1, "micron": 1, "\\u00B5m": 1, "mm": 1e3, "cm": 1e4, "m": 1e6}


def pyramid_pages(tiff: TiffFile) -> list[TiffPage]:
    """The first image and its tiled reductions, largest first. A label or macro photograph has another shape."""
    base = tiff.pages.first
    by_width = {base.imagewidth: base}
    for page in (entry.aspage() for entry in [*(base.pages or []), *tiff.pages]):
        if page.is_tiled and page.samplesperpixel == base.samplesperpixel and 0 < page.imagewidth < base.imagewidth:
            expected_height_px = base.imagelength * page.imagewidth / base.imagewidth
            if abs(page.imagelength - expected_height_px) <= 2 + 2 * base.imagelength / base.imagewidth:
                by_width.setdefault(page.imagewidth, page)
    return [by_width[width] for width in sorted(by_width, reverse=True)]


def stated_mpp(page: TiffPage, ome_pixels: ElementTree.Element | None) -> tuple[float, float] | None:
    """The pixel size from Aperio's description, OME-XML or the resolution tags; never from a magnification."""
    if aperio := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description):
        mpp = float(aperio[1].replace(",", "."))
        return mpp, mpp
    x_um, y_um = (ome_length_um(ome_pixels, key) for key in ("PhysicalSizeX", "PhysicalSizeY"))
    if x_um is not None and y_um is not None:
        return x_um, y_um
    unit_um = _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit) or imagej_unit_um(page.parent)
    if "XResolution" in page.tags and unit_um and all(page.resolution):
        return unit_um / page.resolution[0], unit_um / page.resolution[1]
    return None


def ome_length_um(element: ElementTree.Element | None, key: str) -> float | None:
    """A length in OME-XML. One in an unknown unit counts as 0, which no check accepts."""
    if element is None or key not in element.attrib:
        return None
    return float(element.attrib[key]) * _UM_PER_UNIT.get(element.get(f"{key}Unit", "µm"), 0)


def imagej_unit_um(tiff: TiffFile) -> float | None:
    """ImageJ names the unit of its resolution and spacing in its description."""
    return _UM_PER_UNIT.get((tiff.imagej_metadata or {}).get("unit", ""))


def require_one_colour_plane(tiff: TiffFile) -> None:
    """Refuses z-stacks and fluorescence, of which OpenSlide would show the first plane without a word."""
    pages = [page.aspage() for page in tiff.pages]
    largest = max(pages, key=lambda page: page.imagewidth * page.imagelength)
    planes = sum(page.imagedepth for page in pages if page.shape == largest.shape)
    if planes > 1:
        raise SourceError(f"it holds {planes} focal planes or channels. {ONE_PLANE_ONLY}")
    if largest.dtype != "uint8" or largest.photometric not in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
        raise SourceError(f"its pixels are not 8-bit colour. {ONE_PLANE_ONLY}")
    ndpi_tags = largest.ndpi_tags or {}
    if ndpi_tags.get("Fluorescence") and ndpi_tags.get("Wavelength"):
        raise SourceError(f"it is a fluorescence scan ({ndpi_tags['Fluorescence']}). {ONE_PLANE_ONLY}")
