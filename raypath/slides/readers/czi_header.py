"""What a CZI's XML says about its scale, scenes and channels."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from raypath.slides.readers.base import RGB, Contents, channel_names

_IMAGE = "Metadata/Information/Image"
_TYPES = {"Gray8": "u1", "Bgr24": "u1", "Gray16": "u2", "Bgr48": "u2", "Gray32Float": "f4", "Bgr96Float": "f4"}


def step_um(header: Element, axis: str) -> float:
    """The distance between pixels or planes, or 0 if it is not stated."""
    return round(1e6 * float(header.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value") or 0), 12)


def scene_name(header: Element, scene: int | None) -> str:
    """The name that the scene was given in ZEN, if any."""
    element = header.find(f"{_IMAGE}/Dimensions/S/Scenes/Scene[@Index='{scene}']")
    return "" if element is None else element.get("Name", "")


def describe(header: Element, pixel_types: Sequence[str], planes: Sequence[int]) -> Contents:
    """Returns a CZI's channels and planes. One colour channel is brightfield, unless the file calls it fluorescence."""
    elements = header.findall(f"{_IMAGE}/Dimensions/Channels/Channel")
    names = channel_names([element.get("Name", "") for element in elements], len(pixel_types))
    channels: list[str] = []
    for name, pixel_type in zip(names, pixel_types, strict=True):
        if pixel_type.startswith("Bgr"):
            channels += RGB if len(names) == 1 else [f"{name} {band}" for band in RGB]
        else:
            channels.append(name)
    is_fluorescence = any(element.findtext("ContrastMethod") == "Fluorescence" for element in elements)
    dtype = np.result_type(*(_TYPES[pixel_type] for pixel_type in pixel_types))
    stated_bits = [int(element.text or 0) for element in header.findall(f"{_IMAGE}//ComponentBitCount")]
    depth_um = abs(step_um(header, "Z"))
    return Contents(
        tuple(channels),
        tuple(channels) == RGB and not is_fluorescence,
        dtype,
        min(max(stated_bits, default=0) or 8 * dtype.itemsize, 8 * dtype.itemsize),
        len(planes),
        tuple(plane * depth_um for plane in planes) if depth_um else None,
    )
