"""The scanner that a slide's header names."""

from collections.abc import Mapping
from contextlib import closing

from openslide import OpenSlide, OpenSlideError

from raypath.slides.readers.places import located

_MAKERS = ("dicom.Manufacturer", "philips.DICOM_MANUFACTURER", "tiff.Make")
_MODELS = (
    *("aperio.ScannerType", "hamamatsu.Product", "leica.device-model", "ventana.ScannerModel"),
    *("philips.DICOM_MANUFACTURERS_MODEL_NAME", "dicom.ManufacturerModelName", "tiff.Model"),
)
_SERIALS = (
    *("aperio.ScanScope ID", "hamamatsu.NDP.S/N", "ventana.UnitNumber"),
    *("philips.DICOM_DEVICE_SERIAL_NUMBER", "dicom.DeviceSerialNumber"),
)
_FORMATS_OF_ANY_VENDOR = ("generic-tiff", "dicom")


def read_scanner(path: str) -> str:
    """Returns the scanner's name, such as `aperio CPAPERIOCS`, or "" if the header names none."""
    try:
        with located(path) as place, closing(place), place.header_path() as header, OpenSlide(header) as slide:
            return scanner_in(slide.properties)
    except OpenSlideError:  # The fast path reads some files that OpenSlide cannot.
        return ""


def scanner_in(properties: Mapping[str, str]) -> str:
    """The vendor, model and serial number among OpenSlide's properties."""
    maker, model, serial = (_first_stated(properties, keys) for keys in (_MAKERS, _MODELS, _SERIALS))
    vendor = properties.get("openslide.vendor", "")
    return " ".join(filter(None, (maker if vendor in _FORMATS_OF_ANY_VENDOR else vendor, model, serial)))


def _first_stated(properties: Mapping[str, str], keys: tuple[str, ...]) -> str:
    """Returns the first of these properties that is not blank, or an empty string."""
    for key in keys:
        if value := properties.get(key, "").strip():
            return value
    return ""
