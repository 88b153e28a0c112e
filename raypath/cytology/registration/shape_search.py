"""The exhaustive search for shared shapes: every angle, mirrored or not, at every shift."""

import cv2
import numpy as np
from scipy import fft

from raypath.cytology.registration.deformation import SectionPair, Warp
from raypath.cytology.registration.edges import pixel_grid
from raypath.cytology.registration.geometry import MIRROR, shift, turn

_ANGLES_PER_PX = 1.5  # angles to try per pixel of the window's width
_PEAKS_PER_ANGLE = 3
_MIN_DISTANCE = 0.2  # between poses that count as different, as a share of the section's side


def search_shapes(sections: SectionPair, keep: int) -> list[Warp]:
    """Returns up to `keep` distinct poses at which the sections' edges agree, best first, as warps with no bending."""
    small, large = sections.small, sections.large
    size_px = np.array(small.covered.shape[::-1])
    window_px = int(np.hypot(*size_px))
    canvas = [fft.next_fast_len(side + window_px) for side in large.covered.shape]
    padded = np.pad(np.moveaxis(large.directions, 2, 0), ((0, 0), (window_px, 0), (window_px, 0)))
    spectra = fft.fft2(padded, canvas)
    window = pixel_grid(window_px, window_px)
    scored = []
    for flip in (np.eye(3), MIRROR):
        for angle in np.linspace(0, 2 * np.pi, round(_ANGLES_PER_PX * window_px), endpoint=False):
            to_window = shift(window_px / 2) @ turn(angle) @ flip @ shift(-size_px / 2)
            turned = np.moveaxis(small.directions_at(np.linalg.inv(to_window), window), 2, 0)
            signed, unsigned = fft.ifft2(spectra * fft.fft2(turned, canvas).conj(), overwrite_x=True).real
            scores = abs(signed) + unsigned
            for _ in range(_PEAKS_PER_ANGLE):
                _, score, _, (x, y) = cv2.minMaxLoc(scores)
                matrix = shift((x - window_px, y - window_px)) @ to_window
                polarity = 1 if signed[y, x] >= 0 else -1
                scored.append((score, matrix, polarity))
                # Erase the peak, so that the next is found elsewhere.
                cv2.circle(scores, (x, y), round(_MIN_DISTANCE * sections.side_px), (0,), -1)
    scored.sort(key=lambda entry: -entry[0])
    to_large = np.linalg.inv(large.from_original)
    warps = [Warp(to_large @ matrix @ small.from_original, polarity) for _, matrix, polarity in scored]
    return distinct_warps(sections, warps, keep)


def distinct_warps(sections: SectionPair, warps: list[Warp], keep: int) -> list[Warp]:
    """Returns the first `keep` warps, skipping any that puts the tissue close to where a kept warp does."""
    points = sections.small.points
    moments = points.T @ points / len(points)
    poses = np.array([warp.pose for warp in warps])
    matrices = sections.large.from_original @ poses @ np.linalg.inv(sections.small.from_original)
    kept: list[Warp] = []
    remaining = np.ones(len(warps), bool)
    while remaining.any() and len(kept) < keep:
        first = int(remaining.argmax())
        kept.append(warps[first])
        differences = matrices - matrices[first]
        # The moments give the mean squared distance between two poses without mapping every point.
        mean_squares = (differences @ moments * differences).sum((1, 2))
        remaining &= mean_squares > (_MIN_DISTANCE * sections.side_px) ** 2
    return kept
