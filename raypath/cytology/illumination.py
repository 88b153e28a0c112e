"""Evens out a fluorescence scan's lighting, and brings each channel to eight bits."""

from dataclasses import dataclass

import cv2
import numpy as np

from raypath.slides.scans import Scan

_MAX_SHRINK = 64
_OVERVIEW_PX = 1024
_MAX_OVERVIEW_PX = 2048
_BACKGROUND_PX = 64
_MIN_GLOW = 4
_SIGMA_SHARE = 0.1  # of the slide's side


@dataclass(frozen=True)
class Illumination:
    """A lighting correction, `(pixels - floor) * gain` in each channel. All focal planes share it.

    Attributes:
        floor: The background plus the lowest value above it, over the whole scan (64, 64, channels).
        gain: The factor of each channel (channels,).
        size_px: The scan's width and height.
    """

    floor: np.ndarray
    gain: np.ndarray
    size_px: tuple[int, int]

    @classmethod
    def of(cls, scan: Scan) -> "Illumination":
        """Estimates a scan's correction from its middle plane at low resolution."""
        side_px = max(scan.size_px)
        factor = max(1, min(side_px // _OVERVIEW_PX, _MAX_SHRINK), side_px // _MAX_OVERVIEW_PX)
        shrink = 1 << (factor.bit_length() - 1)  # rounded down to a power of two
        return cls.from_overview(scan.overview(scan.planes // 2, shrink), scan.size_px)

    @classmethod
    def from_overview(cls, overview: np.ndarray, size_px: tuple[int, int]) -> "Illumination":
        """Estimates the correction from a small image (height, width, channels) of a scan of `size_px`."""
        scanned = overview.any(2)
        if not scanned.any():
            scanned = ~scanned
        weights = _smoothed(np.asarray(scanned, np.float32)) + 1e-9
        floors, gains = [], []
        for channel in np.moveaxis(overview, 2, 0).astype(np.float32):
            background = _smoothed(channel) / weights
            detail = (channel - cv2.resize(background, channel.shape[::-1]))[scanned]
            low, high = np.percentile(detail, [0.1, _bright_percentile(detail)])
            floors.append(background + low)
            gains.append(255 / max(4 * high - low, 1))
        return cls(np.dstack(floors).astype(np.float32), np.array(gains, np.float32), size_px)

    @property
    def glass_glows(self) -> bool:
        """Whether the background is above zero, so that black can only mean unscanned."""
        return bool(np.median(self.floor, axis=(0, 1)).max() > _MIN_GLOW)

    def correct(self, pixels: np.ndarray, shrink: int = 1, origin: tuple[int, int] = (0, 0)) -> np.ndarray:
        """Corrects pixels (height, width, channels) that were read from `origin` in level 0, and returns uint8."""
        scale = _BACKGROUND_PX / np.array(self.size_px)
        to_floor = np.column_stack([np.diag(shrink * scale), (np.add(origin, shrink / 2)) * scale - 0.5])
        corrected = np.empty(pixels.shape, np.uint8)
        for channel, gain in enumerate(self.gain.tolist()):
            floor = cv2.warpAffine(
                np.ascontiguousarray(self.floor[..., channel]),
                to_floor,
                pixels.shape[1::-1],
                flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
                borderMode=cv2.BORDER_REPLICATE,
            )
            corrected[..., channel] = cv2.addWeighted(pixels[..., channel], gain, floor, -gain, 0, dtype=cv2.CV_8U)
        return corrected


def _smoothed(image: np.ndarray) -> np.ndarray:
    """Returns a 64 × 64 copy of the image, blurred until only the lighting is left."""
    small = cv2.resize(image, (_BACKGROUND_PX, _BACKGROUND_PX), interpolation=cv2.INTER_AREA)
    sigma_y, sigma_x = _SIGMA_SHARE * _BACKGROUND_PX * max(image.shape) / np.array(image.shape)
    return cv2.GaussianBlur(small, (0, 0), sigma_x, sigmaY=sigma_y, borderType=cv2.BORDER_CONSTANT)


def _bright_percentile(detail: np.ndarray) -> float:
    """Returns the percentile that stands for a bright cell.

    It is the 99th, as published, unless cells cover so little that the 99th would be glass and every cell would
    saturate.
    """
    low, high = np.percentile(detail, [0.1, 99.99])
    levels = (np.clip((detail - low) / max(high - low, 1e-9), 0, 1) * 255).astype(np.uint8)
    covered = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[1].mean()
    return 100 - min(1, 10 * float(covered))
