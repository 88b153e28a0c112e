"""Scans a synthetic smear twice, into multi-plane OME-TIFF files, with faults that are known exactly."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial import KDTree

from raypath.demo.smears import DENSITY, GLOW, Smear
from raypath.demo.stacks import BLOCK_PX, write_stack
from raypath.slides.coordinates import Box

SCALE = 1.472  # brightfield pixels to a fluorescence pixel
_FLUORESCENCE_CHANNELS = ("465 nm", "517 nm", "568 nm", "668 nm")
_BLUR_PX_PER_PLANE = 0.7
_CELL_UM = 45
_MARGIN_PX = 16
_FOCUS_STEP_PX = 8


@dataclass(frozen=True)
class ScanDistortions:
    """How the two scans differ. Lengths are in brightfield pixels.

    Attributes:
        drift_px: The largest smooth displacement along each axis.
        jump_px: The most that each stitched field is out of place along each axis.
        field_px: The side of those fields.
        planes: How many focal planes the brightfield and the fluorescence scan have.
    """

    angle_deg: float = 0
    mirrored: bool = False
    drift_px: float = 4
    jump_px: float = 2
    field_px: float = 3000
    planes: tuple[int, int] = (5, 3)


class ScanPair:
    """Two simulated scans of a smear, with their ground truth.

    That is where each fluorescence pixel lies, and each nucleus's sharpest planes.
    """

    def __init__(self, smear: Smear, mpp: float, faults: ScanDistortions, rng: np.random.Generator) -> None:
        self.smear, self.mpp, self.faults = smear, mpp, faults
        self.sharpest = rng.integers(faults.planes, size=(len(smear.nuclei), 2))
        cos = math.cos(math.radians(faults.angle_deg))
        sin = math.sin(math.radians(faults.angle_deg))
        self._linear_map = SCALE * np.array([[cos, -sin], [sin, cos]]) * [-1 if faults.mirrored else 1, 1]
        # The second scan covers every cell, whatever its angle.
        farthest_px = np.hypot(*(smear.nuclei - np.divide(smear.size_px, 2)).T).max() + _CELL_UM / mpp
        self.fluorescence_px = round(max(*smear.size_px, 2.1 * farthest_px) / SCALE)
        self._offset = np.divide(smear.size_px, 2) - self._linear_map @ (
            self.fluorescence_px * rng.uniform(0.48, 0.52, 2)
        )
        self._phases = rng.uniform(0, 7, 2)
        self._jumps = rng.uniform(-faults.jump_px, faults.jump_px, (64, 64, 2))
        self._noise = rng.standard_normal((2 * BLOCK_PX, 2 * BLOCK_PX, 4), np.float32)
        self._nucleus_tree = KDTree(smear.nuclei)

    def in_brightfield(self, points: np.ndarray) -> np.ndarray:
        """Returns the true brightfield positions of fluorescence points (..., 2)."""
        drift = np.sin(points[..., ::-1] * (2 * np.pi / self.fluorescence_px) + self._phases) * self.faults.drift_px
        fields = (points * (SCALE / self.faults.field_px) + 0.3).astype(int) % len(self._jumps)
        return points @ self._linear_map.T + self._offset + drift + self._jumps[fields[..., 1], fields[..., 0]]

    def write(self, brightfield: Path, fluorescence: Path) -> None:
        """Writes both scans as OME-TIFF files."""
        side_px = self.fluorescence_px
        planes = self.faults.planes
        write_stack(brightfield, self._brightfield, self.smear.size_px, self.mpp, planes[0], 4 / max(1, planes[0] - 1))
        write_stack(
            fluorescence, self._fluorescence, (side_px, side_px), self.mpp * SCALE, planes[1], 1, _FLUORESCENCE_CHANNELS
        )

    def _brightfield(self, box: Box) -> list[np.ndarray] | None:
        """Draws one block's brightfield planes, or returns None for bare glass."""
        padded = (box[0] - _MARGIN_PX, box[1] - _MARGIN_PX, box[2] + 2 * _MARGIN_PX, box[3] + 2 * _MARGIN_PX)
        drawn = self.smear.draw(padded)
        if drawn is None:
            return None
        light = cv2.convertScaleAbs(cv2.exp(-drawn[..., DENSITY]), alpha=245)
        planes = self._defocused(light, lambda points: points + padded[:2], modality=0)
        return [plane[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX] for plane in planes]

    def _fluorescence(self, box: Box) -> list[np.ndarray] | None:
        """Draws one block's fluorescence planes, with uneven lighting and noise, or returns None for bare glass."""
        origin = np.subtract(box[:2], _MARGIN_PX)
        side_px = BLOCK_PX + 2 * _MARGIN_PX
        corners = self.in_brightfield(origin + side_px * np.array([[0, 0], [0, 1], [1, 0], [1, 1]]))
        slack_px = 2 * (self.faults.jump_px + self.faults.drift_px) + 4
        x, y = (corners.min(0) - slack_px).astype(int)
        width, height = (np.ptp(corners, 0) + 2 * slack_px).astype(int)
        drawn = self.smear.draw((x, y, width, height))
        if drawn is None:
            return None
        points = origin + _pixel_grid(side_px, side_px, 1)
        sources = (self.in_brightfield(points) - (x, y)).astype(np.float32)
        glow = cv2.remap(cv2.GaussianBlur(drawn[..., GLOW], (0, 0), 0.6), sources, None, cv2.INTER_LINEAR)
        lamp = (150 + 250 * points.mean(2, keepdims=True) / self.fluorescence_px).astype(np.float32)
        planes = self._defocused(lamp + 2000 * glow, lambda points: self.in_brightfield(points + origin), modality=1)
        rng = np.random.default_rng(box[:2])
        noisy_planes = []
        for plane, (left, top) in zip(planes, rng.integers(BLOCK_PX, size=(len(planes), 2)), strict=True):
            block = plane[_MARGIN_PX:-_MARGIN_PX, _MARGIN_PX:-_MARGIN_PX]
            noise = self._noise[top : top + BLOCK_PX, left : left + BLOCK_PX]
            noisy_planes.append((block + 20 * noise).clip(1, 4095).astype(np.uint16))
        return noisy_planes

    def _defocused(
        self, sharp: np.ndarray, locate: Callable[[np.ndarray], np.ndarray], modality: int
    ) -> list[np.ndarray]:
        """Returns every focal plane, with each pixel blurred by how far its nearest nucleus is from that plane.

        `locate` converts points on `sharp` to brightfield pixels.
        """
        count = self.faults.planes[modality]
        height, width = sharp.shape[:2]
        nearest = self._nucleus_tree.query(locate(_pixel_grid(width, height, _FOCUS_STEP_PX)))[1]
        sharpest = cv2.resize(
            self.sharpest[nearest, modality].astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST
        )
        planes = [sharp.copy() for _ in range(count)]
        for distance in range(1, count):
            blurred = cv2.GaussianBlur(sharp, (0, 0), _BLUR_PX_PER_PLANE * math.sqrt(distance))
            for plane, pixels in enumerate(planes):
                cv2.copyTo(blurred, np.isin(sharpest, (plane - distance, plane + distance)).view(np.uint8), pixels)
        return planes


def _pixel_grid(width: int, height: int, step: int) -> np.ndarray:
    """Returns the x, y of every `step`-th pixel (rows, columns, 2)."""
    return np.stack(np.meshgrid(np.arange(step // 2, width, step), np.arange(step // 2, height, step)), -1)
