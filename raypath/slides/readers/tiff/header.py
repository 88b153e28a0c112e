"""The pixel size that a TIFF states, in its tags or its description."""

import re
from xml.etree.ElementTree import Element

from tifffile import RESUNIT, TiffFile, TiffPage

_UM_PER_RESOLUTION_UNIT: dict[int, int] = {
    RESUNIT.INCH: 25_400,
    RESUNIT.CENTIMETER: 10_000,
    RESUNIT.MILLIMETER: 1_000,
    RESUNIT.MICROMETER: 1,
}
_MICROMETRE_NAMES = ("µm", "μm", "um", "\\u00B5m", "micron", "microns", "micrometer", "micrometre")
_UM_PER_UNIT = {"pm": 1e-6, "Å": 1e-4, "nm": 1e-3, "mm": 1e3, "cm": 1e4, "in": 25_400, "inch": 25_400, "m": 1e6}
_UM_PER_UNIT |= dict.fromkeys(_MICROMETRE_NAMES, 1)
_APERIO_MPP = re.compile(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+(?:[eE][-+]?\d+)?)")


def stated_mpp(page: TiffPage, ome_pixels: Element | None = None) -> tuple[float, float] | None:
    """The pixel size from Aperio's description, OME-XML or the resolution tags; never from a magnification."""
    if aperio := _APERIO_MPP.findall(page.description):
        # A description that was added to may state it twice. OpenSlide, too, takes the last.
        mpp = float(aperio[-1].replace(",", "."))
        return mpp, mpp
    x_um, y_um = (ome_length_um(ome_pixels, key) for key in ("PhysicalSizeX", "PhysicalSizeY"))
    if x_um is not None and y_um is not None:
        return x_um, y_um
    unit_um = _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit) or imagej_unit_um(page.parent)
    if "XResolution" in page.tags and unit_um and all(page.resolution):
        return unit_um / page.resolution[0], unit_um / page.resolution[1]
    return None


def ome_length_um(element: Element | None, key: str) -> float | None:
    """Returns a length from OME-XML in µm. A length in an unknown unit counts as 0, which no check accepts."""
    if element is None or key not in element.attrib:
        return None
    return float(element.attrib[key]) * _UM_PER_UNIT.get(element.get(f"{key}Unit", "µm"), 0)


def imagej_unit_um(tiff: TiffFile) -> float | None:
    """Returns the µm in the unit that ImageJ's description names for the resolution and spacing."""
    return _UM_PER_UNIT.get((tiff.imagej_metadata or {}).get("unit", ""))
