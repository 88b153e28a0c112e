"""Applies an alpha channel. Transparent pixels count as not scanned."""

import numpy as np

from raypath.slides.readers.base import Contents, Patch


def flatten(pixels: np.ndarray, contents: Contents, *, is_premultiplied: bool = False) -> Patch:
    """Blends the channels with the background, taking the sample after them as alpha."""
    count = len(contents.channels)
    opaque = 1 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    colour, alpha = pixels[..., :count], pixels[..., count : count + 1] / np.float32(opaque)
    flat = (colour if is_premultiplied else colour * alpha) + (1 - alpha) * contents.background
    if pixels.dtype.kind != "f":
        flat = np.minimum(np.rint(flat), opaque)
    return Patch(flat.astype(pixels.dtype), alpha[..., 0] < 0.5)
