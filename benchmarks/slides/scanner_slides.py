"""Slides of any size as Aperio's scanners write them, made of real H&E from RAYPATH_TEST_DATA.

A square of skin from the 20× scan CMU-1 is mirrored over the slide, and enlarged for a finer pixel size. Only distinct
stored tiles are encoded, so a slide takes little longer to build than to write.
"""

import io
import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Literal

import cv2
import imagecodecs
import numpy as np
import tifffile
from openslide import OpenSlide
from PIL import Image

from raypath.slides.coordinates import Level, tile_grid
from raypath.slides.options import Tiling

Codec = Literal["rgb", "ycbcr", "jpeg2000"]

_SOURCE = "slides/svs/cmu-1-small-region.svs"
_SOURCE_MPP = 0.5
_TISSUE_CORNER = (760, 1940)
_GLASS_CORNER = (240, 0)
_PERIOD_TILES = 12  # stored tiles after which level 0 repeats
_SMALLEST_LEVEL_PX = 4096  # Levels are added until one fits.
_JPEG2000_BYTES_PER_PX = 13_900 / 256**2  # as in TCGA's files of "J2K/KDU Q=70"


def scanner_slide(
    path: Path,
    *,
    tiles_across: int,
    tiles_down: int,
    mpp: float,
    stored_px: int,
    codec: Codec,
    jpeg_quality: int = 70,
    tissue_share: float = 1,
    variant: int = 0,
) -> Path:
    """Writes an SVS file, and gives its path.

    Args:
        path: Where to write.
        tiles_across: The width, in tiles of 256 px at 0.5 µm/px.
        tiles_down: The height, likewise.
        mpp: The scan's pixel size.
        stored_px: The side of a stored tile.
        codec: JPEG in RGB, JPEG in YCbCr 4:2:0, or JPEG 2000.
        jpeg_quality: Aperio's default is 70. CMU-1 itself has 30.
        tissue_share: Below 1, the tissue is a rectangle in the middle of real glass.
        variant: Shifts the pattern, so that slides of one size differ.
    """
    size_px = np.multiply((tiles_across, tiles_down), tile_grid([Level((1, 1), (1, 1))], (mpp, mpp), Tiling()).cell_px)
    # Glass ends on the corners of level 0's stored tiles.
    margin_px = np.rint(size_px * (1 - tissue_share**0.5) / 2 / stored_px).astype(int) * stored_px
    tissue = np.roll(_tissue(_PERIOD_TILES * stored_px, mpp), 101 * variant, axis=(0, 1))
    glass = _real_square(_GLASS_CORNER, stored_px)
    tags = {
        "rgb": {"compression": "jpeg", "photometric": "rgb", "compressionargs": {"outcolorspace": "rgb"}},
        "ycbcr": {"compression": "jpeg", "photometric": "ycbcr", "subsampling": (2, 2)},
        "jpeg2000": {"compression": tifffile.COMPRESSION.APERIO_JP2000_RGB, "photometric": "rgb"},
    }[codec]
    encode = partial(_encoded, codec=codec, jpeg_quality=jpeg_quality)
    header = f"Aperio Image Library v11.2.1\n{size_px[0]}x{size_px[1]} ({stored_px}x{stored_px})"
    downsamples = [1, 4, *(4 * step for step in (4, 16, 64) if size_px.max() / step > _SMALLEST_LEVEL_PX)]
    with tifffile.TiffWriter(path, bigtiff=size_px.prod() > 4e9) as tiff:
        for downsample in downsamples:
            width_px, height_px = level_px = size_px // downsample
            level_glass = np.tile(_shrunk(glass, downsample), (downsample * 2,) * 2 + (1,))[:stored_px, :stored_px]
            tiff.write(
                _stored_tiles(_shrunk(tissue, downsample), level_glass, level_px, margin_px // downsample, encode),
                shape=(height_px, width_px, 3),
                dtype=np.uint8,
                tile=(stored_px, stored_px),
                description=f"{header}|AppMag = {round(1 / mpp) * 10}|MPP = {mpp}" if downsample == 1 else header,
                metadata=None,
                **tags,
            )
            if downsample == 1:  # Readers take an SVS file's second page for its thumbnail.
                tiff.write(_shrunk(tissue, 16), photometric="rgb", description=header, metadata=None)
    return path


@cache
def _real_square(corner: tuple[int, int], side_px: int) -> np.ndarray:
    if "RAYPATH_TEST_DATA" not in os.environ:
        raise SystemExit("Set RAYPATH_TEST_DATA to the folder of real test files.")
    with OpenSlide(Path(os.environ["RAYPATH_TEST_DATA"], _SOURCE)) as slide:
        return np.asarray(slide.read_region(corner, 0, (side_px, side_px)).convert("RGB"))


def _tissue(period_px: int, mpp: float) -> np.ndarray:
    """Returns a square of real tissue that repeats without a seam."""
    zoom = round(_SOURCE_MPP / mpp)
    sample = _real_square(_TISSUE_CORNER, period_px // 4)
    sample = cv2.resize(sample, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)[:period_px, :period_px]
    return np.pad(sample, [(0, period_px - len(sample))] * 2 + [(0, 0)], mode="symmetric")


def _shrunk(pixels: np.ndarray, downsample: int) -> np.ndarray:
    return cv2.resize(pixels, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)


def _stored_tiles(
    tissue: np.ndarray, glass: np.ndarray, size_px: np.ndarray, margin_px: np.ndarray, encode: Callable[..., bytes]
) -> Iterator[bytes]:
    """Yields a level's encoded tiles row by row: repeated tissue, inside a margin of glass."""
    stored_px, period_px = len(glass), len(tissue)

    def spans(axis: int) -> list[tuple[int, int, int]]:
        """Returns where each tile starts in the pattern, and where the tissue starts and stops in the tile."""
        starts = np.arange(0, size_px[axis], stored_px)
        first, stop = (np.clip(edge - starts, 0, stored_px) for edge in (margin_px[axis], (size_px - margin_px)[axis]))
        offsets = np.where(first < stop, starts % period_px, 0)  # tiles of bare glass share one cache entry
        return list(zip(offsets.tolist(), first.tolist(), stop.tolist(), strict=True))

    @cache
    def stream(x: tuple[int, int, int], y: tuple[int, int, int]) -> bytes:
        pixels = glass.copy()
        rows, columns = (np.arange(start + first, start + stop) % period_px for start, first, stop in (y, x))
        pixels[y[1] : y[2], x[1] : x[2]] = tissue[np.ix_(rows, columns)]
        return encode(pixels)

    columns = spans(0)
    return (stream(x, y) for y in spans(1) for x in columns)


def _encoded(pixels: np.ndarray, codec: Codec, jpeg_quality: int) -> bytes:
    if codec == "jpeg2000":
        stream = io.BytesIO()
        rates = [3 / _JPEG2000_BYTES_PER_PX]
        Image.fromarray(pixels).save(stream, "JPEG2000", no_jp2=True, irreversible=True, mct=1, quality_layers=rates)
        return stream.getvalue()
    subsampling = "444" if codec == "rgb" else "420"
    return imagecodecs.jpeg8_encode(
        pixels, level=jpeg_quality, colorspace="rgb", outcolorspace=codec, subsampling=subsampling
    )
