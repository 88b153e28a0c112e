"""Synthetic H&E slides, written as real pyramidal files."""

from pathlib import Path

import cv2
import numpy as np

from raypath.slides.readers.vips import libvips

_SLIDE_UM = (640, 512)
_FIELD_UM = 128  # one tile at the default settings
# The column and row of each field that the tissue always fills.
_FILLED_FIELDS = np.array([(1, 0), (2, 0), (0, 1), (1, 1), (2, 1), (3, 1), (1, 2), (2, 2)])
_DRAWING_MPP = 0.5
_GLASS_RGB = (243, 242, 244)
_PEN_RGBS = ((30, 125, 85), (35, 70, 170), (35, 35, 40))


def write_pyramid(path: str | Path, pixels: np.ndarray, *, mpp: float) -> None:
    """Writes RGB pixels as a tiled JPEG pyramid of halves, with Aperio's description if `path` ends in `.svs`."""
    vips = libvips()
    image = vips.Image.new_from_array(pixels, interpretation="srgb").copy(xres=1000 / mpp, yres=1000 / mpp)
    if Path(path).suffix == ".svs":
        image.set_type(vips.GValue.gstr_type, "image-description", f"Aperio-style synthetic slide\n|MPP = {mpp}")
    image.tiffsave(
        str(path), tile=True, tile_width=256, tile_height=256, pyramid=True, compression="jpeg", Q=85, resunit="cm"
    )


def draw_slide(path: str | Path, *, crowded: bool, rng: np.random.Generator, mpp: float) -> np.ndarray:
    """Writes a piece of tissue on glass, 640 × 512 µm. If `crowded`, part of it is packed with large dark nuclei.

    Returns:
        The level-0 boxes of the packed fields (n, 4).
    """
    width_px, height_px = (round(side_um / _DRAWING_MPP) for side_um in _SLIDE_UM)
    tissue = _draw_stroma(width_px, height_px, rng)
    haematoxylin = np.array([105, 65, 150]) + rng.uniform(-12, 12, 3)
    _draw_nuclei(tissue, rng.uniform(0, (width_px, height_px), (900, 2)), 3.0, haematoxylin, rng)
    fields = _FILLED_FIELDS[:0]
    if crowded:
        fields = rng.choice(_FILLED_FIELDS, 4, replace=False)
        _draw_nuclei(tissue, _crowded_centres(fields, rng), 6.0, haematoxylin * 0.6, rng)
    grain = rng.integers(0, 28, (height_px, width_px), np.uint8)
    tissue = cv2.subtract(cv2.blur(tissue, (2, 2)), cv2.cvtColor(grain, cv2.COLOR_GRAY2RGB))

    pixels = np.tile(np.array([_GLASS_RGB] * width_px, np.uint8), (height_px, 1, 1))
    cv2.copyTo(tissue, _draw_outline(width_px, height_px, rng), pixels)
    if rng.random() < 0.3:
        start, end = ((round(width_px * rng.uniform(0.92, 0.97)), round(height_px * y)) for y in (0.1, 0.9))
        cv2.line(pixels, start, end, _PEN_RGBS[rng.integers(len(_PEN_RGBS))], thickness=90)
    scale = _DRAWING_MPP / mpp
    interpolation = cv2.INTER_CUBIC if scale > 1 else cv2.INTER_AREA
    write_pyramid(path, cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=interpolation), mpp=mpp)
    return np.rint(np.hstack([fields, np.ones_like(fields)]) * _FIELD_UM / mpp).astype(np.int64)


def _draw_stroma(width_px: int, height_px: int, rng: np.random.Generator) -> np.ndarray:
    eosin_absorbs = np.array([22, 95, 55]) * rng.uniform(0.8, 1.2) + rng.uniform(-6, 6, 3)
    fibres = rng.uniform(0.55, 1.35, (height_px // 6, width_px // 16, 1))
    coarse = np.clip(_GLASS_RGB - fibres * eosin_absorbs, 0, 255).astype(np.uint8)
    return cv2.resize(coarse, (width_px, height_px), interpolation=cv2.INTER_CUBIC)


def _draw_outline(width_px: int, height_px: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the tissue's mask: a lobed blob of about four fields by three.

    It stays clear of the right edge, where a pen mark may be drawn.
    """
    angles = np.linspace(0, 2 * np.pi, 120)
    radii = 1 + sum(rng.uniform(0, 0.05) * np.cos(lobes * angles + rng.uniform(0, 2 * np.pi)) for lobes in (2, 3, 5))
    centre = np.array([0.4, 0.385]) + rng.uniform(-0.015, 0.015, 2)
    points = centre + np.column_stack([np.cos(angles), np.sin(angles)]) * np.outer(radii, (0.37, 0.35))
    outline = np.zeros((height_px, width_px), np.uint8)
    return cv2.fillPoly(outline, [np.rint(points * (width_px, height_px)).astype(np.int32)], [1])


def _crowded_centres(fields: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns the centres of 110 random nuclei in each field, in drawing pixels."""
    within_field = rng.uniform(0.04, 0.96, (len(fields), 110, 2))
    return (fields[:, None] + within_field).reshape(-1, 2) * _FIELD_UM / _DRAWING_MPP


def _draw_nuclei(
    tissue: np.ndarray, centres_px: np.ndarray, radius_um: float, rgb: np.ndarray, rng: np.random.Generator
) -> None:
    count = len(centres_px)
    axes_px = rng.uniform((0.9, 0.6), (1.3, 0.9), (count, 2)) * radius_um / _DRAWING_MPP
    angles = rng.uniform(0, 180, count)
    colours = rgb * rng.uniform(0.8, 1.25, (count, 1))
    for centre, axes, angle, colour in zip(centres_px, axes_px, angles, colours, strict=True):
        cv2.ellipse(tissue, (centre.tolist(), (2 * axes).tolist(), float(angle)), colour.tolist(), cv2.FILLED)
