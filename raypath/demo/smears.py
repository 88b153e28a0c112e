"""Draws the cells of a synthetic cytology slide, from which `scans` simulates its scans."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from raypath.slides.coordinates import Box, window

# A stamp's channels: optical density in red, green and blue, then light in four fluorescence channels.
DENSITY = slice(0, 3)
GLOW = slice(3, 7)
_NUCLEUS = np.array([1.25, 1.35, 0.7, 0.5, 0.05, -0.15, 0.1], np.float32)
_CYTOPLASMS = np.array([[0.42, 0.2, 0.17, 0.1, 0.45, 0.25, 0.1], [0.12, 0.36, 0.26, 0.1, 0.25, 0.5, 0.3]], np.float32)
_STAMP_UM = 64
_SPACING_UM = 62


@dataclass(frozen=True)
class Smear:
    """A slide's cell images, or stamps (height, width, 7), with their top left corners and their nuclei.

    Positions are in brightfield pixels.
    """

    size_px: tuple[int, int]
    stamps: Sequence[np.ndarray]
    corners: np.ndarray
    nuclei: np.ndarray

    def draw(self, box: Box) -> np.ndarray | None:
        """Returns all seven channels within a box, or None if it is bare glass."""
        reach = max(self.stamps[0].shape[:2]) if len(self.stamps) else 0
        near = ((self.corners > np.subtract(box[:2], reach)) & (self.corners < np.add(box[:2], box[2:]))).all(1)
        canvas = None
        for number in np.flatnonzero(near).tolist():
            stamp = self.stamps[number]
            x, y = self.corners[number].tolist()
            height, width = stamp.shape[:2]
            stamp_box = (x, y, width, height)
            if x + width > box[0] and y + height > box[1]:
                if canvas is None:
                    canvas = np.zeros((box[3], box[2], 7), np.float32)
                canvas[window(box, stamp_box)] += stamp[window(stamp_box, box)]
        return canvas


def draw_cell(mpp: float, rng: np.random.Generator, *, dark_nucleus: bool = False, halo: bool = False) -> np.ndarray:
    """Draws a squamous cell with its nucleus at the centre.

    A dark nucleus shows only in brightfield, and a halo only in fluorescence.
    """
    side_px = round(_STAMP_UM / mpp) | 1
    y_um, x_um = (np.mgrid[:side_px, :side_px].astype(np.float32) - side_px // 2) * mpp

    def shape(centre_um: np.ndarray, radius_um: float, roughness: float) -> np.ndarray:
        """Draws the mask of a disc with a wavy outline."""
        angle = np.arctan2(y_um - centre_um[1], x_um - centre_um[0])
        waves = sum(
            rng.normal(0, roughness / turns) * np.cos(turns * angle + rng.uniform(0, 7)) for turns in range(2, 7)
        )
        inside_um = radius_um * (1 + waves) - np.hypot(x_um - centre_um[0], y_um - centre_um[1])
        return np.clip(inside_um / mpp + 0.5, 0, 1).astype(np.float32)

    def grain(size_um: float) -> np.ndarray:
        """Draws smooth noise of unit variance."""
        noise = cv2.GaussianBlur(rng.standard_normal(x_um.shape, np.float32), (0, 0), size_um / mpp)
        return noise / noise.std()

    nucleus_um = rng.uniform(3.6, 5)
    body = shape(rng.normal(0, 2, 2), rng.uniform(17, 22), 0.15) * (1 + 0.14 * grain(0.5) + 0.12 * grain(2.5))
    nucleus = shape(np.zeros(2), nucleus_um, 0.06) * (1 + 0.15 * grain(0.4))
    stamp = body[..., None] * _CYTOPLASMS[rng.integers(2)] + nucleus[..., None] * _NUCLEUS
    stamp[..., DENSITY] += nucleus[..., None] * _NUCLEUS[DENSITY] * (0.5 if dark_nucleus else -0.25)
    if halo:
        stamp[..., 6] += 0.5 * np.exp(-(((np.hypot(x_um, y_um) - nucleus_um - 3) / 2) ** 2))
    return stamp.astype(np.float32)


def scatter(
    stamps: Sequence[np.ndarray], side_px: int, mpp: float, rng: np.random.Generator, filled: float = 0.5
) -> Smear:
    """Lays cells in a round spot at the middle of a square slide. They may touch, but nuclei stay apart."""
    spacing_px = _SPACING_UM / mpp
    steps = np.arange(0.75, side_px / spacing_px - 0.75) * spacing_px
    places = np.stack(np.meshgrid(steps, steps), -1).reshape(-1, 2)
    if len(places) < len(stamps):
        raise ValueError(f"{side_px} px have room for {len(places)} cells, not {len(stamps)}.")
    # Only the share `filled` of the spot's places get a cell, so that each smear has a different pattern of gaps.
    spot = np.argsort(np.hypot(*(places - side_px / 2).T), kind="stable")[: round(len(stamps) / filled)]
    nuclei = np.rint(
        rng.permutation(places[spot])[: len(stamps)] + rng.uniform(-0.3, 0.3, (len(stamps), 2)) * spacing_px
    )
    return Smear((side_px, side_px), stamps, nuclei.astype(int) - len(stamps[0]) // 2, nuclei)


def from_photograph(rgb: np.ndarray, nuclei: np.ndarray) -> Smear:
    """Makes a smear of a real brightfield picture.

    Its fluorescence is made up: each channel peaks at a different density, as quenching dyes do.
    """
    white = np.percentile(rgb, 99, axis=(0, 1))
    density = -np.log(np.clip(rgb / white, 0.02, 1)).astype(np.float32)
    dyes = np.dstack([density, density.mean(2)]) / np.array([0.5, 0.25, 1, 0.12], np.float32)
    stamp = np.dstack([density, 1.5 * dyes * np.exp(-dyes)])
    return Smear((rgb.shape[1], rgb.shape[0]), [stamp], np.zeros((1, 2), int), nuclei)
