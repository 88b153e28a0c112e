"""Draws attention as colour, from level-0 boxes. Memory grows with the number of tiles, never the slide's area."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from raypath.slides.coordinates import Size, picture_corners
from raypath.storage import files

_BLUE_TO_RED = ((35, 65, 190), (95, 170, 230), (255, 245, 170), (250, 140, 55), (205, 15, 30))
_STEPS = 255
_NO_TILE = _STEPS
# RGBA by step. Where there is no tile it is clear, and white in a viewer that ignores that.
_PALETTE = np.full((_STEPS + 1, 4), 255, np.uint8)
_PALETTE[:_STEPS, :3] = np.transpose(
    [np.interp(range(_STEPS), np.linspace(0, _STEPS - 1, len(band)), band) for band in zip(*_BLUE_TO_RED, strict=True)]
)
_PALETTE[_NO_TILE, 3] = 0

_LEAST_REACH = 2.0
_TOP_QUANTILE = 0.999
_MAX_TIFF_SIDE_PX = 16_384
_TIFF_TILE_PX = 512


@dataclass(frozen=True)
class Scale:
    """A colour scale for attention weights.

    Yellow is an even share of the attention, red `reach` times as much, and blue `reach` times less.
    Colouring by rank would make nearly even attention look as decided as sharp attention.
    """

    even: float
    reach: float

    @classmethod
    def of(cls, weights: np.ndarray) -> "Scale":
        """Returns the scale for weights that are to be compared, such as those of all a patient's slides."""
        if not weights.any():
            return cls(1, _LEAST_REACH)
        even = float(weights.mean(dtype=float))
        return cls(even, max(_LEAST_REACH, float(np.quantile(weights, _TOP_QUANTILE)) / even))

    def steps(self, weights: np.ndarray) -> np.ndarray:
        """Returns each weight's index in the palette."""
        ratios = np.clip(weights.astype(float) / self.even, 1 / self.reach, self.reach)
        return np.rint((1 + np.log(ratios) / math.log(self.reach)) / 2 * (_STEPS - 1)).astype(np.uint8)

    def colours(self, weights: np.ndarray) -> np.ndarray:
        """Returns each weight's RGB, as uint8 (n, 3)."""
        return _PALETTE[self.steps(weights), :3]


def key_colours() -> list[str]:
    """Returns evenly spaced colours of the scale, for a legend in CSS."""
    return ["#" + bytes(rgb).hex() for rgb in _BLUE_TO_RED]


def overlay_png(
    boxes: np.ndarray, weights: np.ndarray, size_px: Size, picture_px: Size, scale: Scale | None = None
) -> bytes:
    """Returns a PNG of `picture_px` that covers a slide of `size_px`, and is clear where there is no tile."""
    corners, steps = _place_tiles(boxes, (scale or Scale.of(weights)).steps(weights), size_px, picture_px)
    picture = Image.fromarray(_paint_rows(corners, steps, picture_px[0], 0, picture_px[1]))
    picture.putpalette(_PALETTE.tobytes(), "RGBA")
    png = io.BytesIO()
    picture.save(png, "PNG")
    return png.getvalue()


def write_pyramid(
    uri: str, boxes: np.ndarray, weights: np.ndarray, size_px: Size, mpp: float | None, scale: Scale | None = None
) -> int:
    """Writes a tiled, pyramidal RGBA TIFF that covers the whole of a slide of `size_px` and `mpp`.

    Returns:
        How many of the slide's pixels lie along one of the heatmap's: the least power of two that brings it
        within 16,384 px. Its resolution tags allow for that.
    """
    steps = (scale or Scale.of(weights)).steps(weights)
    first = _halvings_to_fit(size_px, _MAX_TIFF_SIDE_PX)
    last = _halvings_to_fit(size_px, _TIFF_TILE_PX)
    content = io.BytesIO()  # a TIFF is not written from start to end, as S3 needs
    with tifffile.TiffWriter(content) as tiff:
        for downsample in (2**power for power in range(first, last + 1)):
            width_px, height_px = (math.ceil(side_px / downsample) for side_px in size_px)
            covered_px = width_px * downsample, height_px * downsample
            corners, placed_steps = _place_tiles(boxes, steps, covered_px, (width_px, height_px))
            tiff.write(
                _encoded_tiles(corners, placed_steps, width_px, height_px),
                shape=(height_px, width_px, 4),
                dtype=np.uint8,
                tile=(_TIFF_TILE_PX, _TIFF_TILE_PX),
                compression="adobe_deflate",
                photometric="rgb",
                extrasamples=["unassalpha"],
                subfiletype=int(downsample > 2**first),
                resolution=(10_000 / (mpp * downsample),) * 2 if mpp else None,
                resolutionunit="centimeter" if mpp else None,
                metadata=None,
            )
    files.write_bytes(uri, content.getvalue())
    return 2**first


def _halvings_to_fit(size_px: Size, side_px: int) -> int:
    """Returns how often a size must be halved for its longer side to be at most `side_px`."""
    return max(0, math.ceil(math.log2(max(size_px) / side_px)))


def _place_tiles(
    boxes: np.ndarray, steps: np.ndarray, size_px: Size, picture_px: Size
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tiles' corners on a picture, and their steps. The reddest come last, so no overlap hides them."""
    rows = np.flatnonzero(((boxes[:, :2] < size_px) & (boxes[:, :2] + boxes[:, 2:] > 0)).all(1))
    rows = rows[np.argsort(steps[rows], kind="stable")]
    return picture_corners(boxes[rows], size_px, np.broadcast_to(0, picture_px[::-1])), steps[rows]


def _paint_rows(corners: np.ndarray, steps: np.ndarray, width_px: int, top_px: int, height_px: int) -> np.ndarray:
    """Paints `height_px` rows of the picture from `top_px` on, as indices in the palette."""
    band = np.full((height_px, width_px), _NO_TILE, np.uint8)
    rows = (corners[:, 1] < top_px + height_px) & (corners[:, 3] > top_px)
    within = (corners[rows] - (0, top_px, 0, top_px)).clip(0)
    for left, top, right, bottom, step in zip(*within.T.tolist(), steps[rows].tolist(), strict=True):
        band[top:bottom, left:right] = step
    return band


def _encoded_tiles(corners: np.ndarray, steps: np.ndarray, width_px: int, height_px: int) -> Iterator[bytes]:
    """Yields the deflated RGBA tiles of one TIFF level, row by row."""

    def encoded(tile: np.ndarray) -> bytes:
        return bytes(imagecodecs.deflate_encode(_PALETTE.view(np.uint32).take(tile).tobytes()))

    clear = encoded(np.full((_TIFF_TILE_PX, _TIFF_TILE_PX), _NO_TILE))
    across = math.ceil(width_px / _TIFF_TILE_PX)
    for top_px in range(0, height_px, _TIFF_TILE_PX):
        for tile in np.hsplit(_paint_rows(corners, steps, across * _TIFF_TILE_PX, top_px, _TIFF_TILE_PX), across):
            yield clear if tile.min() == _NO_TILE else encoded(tile)
