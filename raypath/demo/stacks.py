"""Writes focal planes as a tiled, pyramidal OME-TIFF, drawn a block at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile

from raypath.slides.coordinates import Box, cells_between

_TILE_PX = 256
_SHRINK = 4
BLOCK_PX = _TILE_PX * _SHRINK


def write_stack(
    path: Path,
    draw: Callable[[Box], list[np.ndarray] | None],
    size_px: tuple[int, int],
    mpp: float,
    planes: int,
    plane_um: float,
    channels: Sequence[str] = (),
) -> None:
    """Writes JPEG RGB or, given `channels`, 16-bit fluorescence.

    `draw` gives a block's planes, or None for bare glass, which is bright in RGB and unscanned in fluorescence.
    """
    pages = planes * max(1, len(channels))
    encode: Any = imagecodecs.zstd_encode if channels else _jpeg
    if channels:
        glass = encode(np.zeros((_TILE_PX, _TILE_PX), np.uint16))
    else:
        glass = encode(np.full((_TILE_PX, _TILE_PX, 3), 245, np.uint8))
    # The file is written a whole plane at a time, so tiles are held here, compressed, by shrink, page, column and row.
    tiles: dict[tuple[int, int, int, int], bytes] = defaultdict(lambda: glass)
    for column, row in cells_between((0, 0), -(-np.array(size_px) // BLOCK_PX)).tolist():
        drawn = draw((column * BLOCK_PX, row * BLOCK_PX, BLOCK_PX, BLOCK_PX)) or []
        if channels:  # each channel is a page
            drawn = [channel for plane in drawn for channel in cv2.split(plane)]
        for page, pixels in enumerate(drawn):
            shrunk = cv2.resize(pixels, (_TILE_PX, _TILE_PX), interpolation=cv2.INTER_AREA)
            tiles[_SHRINK, page, column, row] = encode(shrunk)
            for x, y in cells_between((0, 0), (_SHRINK, _SHRINK)).tolist():
                tile = np.ascontiguousarray(pixels[y * _TILE_PX :, x * _TILE_PX :][:_TILE_PX, :_TILE_PX])
                tiles[1, page, column * _SHRINK + x, row * _SHRINK + y] = encode(tile)

    metadata: dict[str, Any] = {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp, "PhysicalSizeZ": plane_um}
    metadata |= {"axes": "ZCYX", "Channel": {"Name": list(channels)}} if channels else {"axes": "ZYXS"}
    with tifffile.TiffWriter(path, bigtiff=True, ome=True) as tiff:
        for shrink in (1, _SHRINK):
            width, height = (-(-side // shrink) for side in size_px)
            grid = cells_between((0, 0), (-(-width // _TILE_PX), -(-height // _TILE_PX))).tolist()
            tiff.write(
                iter([tiles[shrink, page, x, y] for page in range(pages) for x, y in grid]),
                shape=(planes, len(channels), height, width) if channels else (planes, height, width, 3),
                dtype=np.uint16 if channels else np.uint8,
                photometric="minisblack" if channels else "rgb",
                compression="zstd" if channels else "jpeg",
                tile=(_TILE_PX, _TILE_PX),
                subifds=1 if shrink == 1 else None,
                subfiletype=int(shrink > 1),
                metadata=metadata if shrink == 1 else None,
            )


def _jpeg(pixels: np.ndarray) -> bytes:
    return bytes(imagecodecs.jpeg8_encode(pixels, level=90, subsampling=(2, 2)))
