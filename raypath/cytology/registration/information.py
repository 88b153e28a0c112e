"""Mutual information of labelled images: from counts, and at every shift at once."""

import math

import cv2
import numpy as np


def _n_log_n(counts: np.ndarray) -> np.ndarray:
    """Returns n log2(n) for each count, and 0 for a count of 0."""
    return counts * np.log2(np.maximum(counts, 1))


def shared_bits(counts: np.ndarray) -> np.ndarray:
    """Returns the mutual information times the number of pixels, from joint counts (labels, labels, ...)."""
    rows, columns = counts.sum(1), counts.sum(0)
    return _n_log_n(counts).sum((0, 1)) - _n_log_n(rows).sum(0) - _n_log_n(columns).sum(0) + _n_log_n(rows.sum(0))


class CrossInformation:
    """Counts the pairs of labels between a square template and an image, at every shift of the template.

    Each pair of labels is counted at all shifts by one inverse FFT. The template may extend past the image's border by
    `overhang_px`.

    Labels run from 0 to `labels - 1`; any other value marks a pixel that is not part of the template.
    """

    def __init__(self, image: np.ndarray, labels: int, template_px: int, overhang_px: int) -> None:
        self._labels = labels
        self._shifts = [max(1, side + 2 * overhang_px - template_px + 1) for side in image.shape]
        # One margin serves both sides, since the transform wraps around.
        self._canvas = [_fast_length(max(side + overhang_px, template_px)) for side in image.shape]
        self._spectra = [self._spectrum(image == label, overhang_px) for label in range(labels)]

    def _spectrum(self, indicator: np.ndarray, margin_px: int = 0) -> np.ndarray:
        """Returns the Fourier transform of a mask that is placed `margin_px` from the corner of an empty canvas."""
        canvas = np.zeros(self._canvas, np.float32)
        canvas[margin_px : margin_px + indicator.shape[0], margin_px : margin_px + indicator.shape[1]] = indicator
        return cv2.dft(canvas, canvas)

    def counts(self, template: np.ndarray) -> np.ndarray:
        """Returns joint counts (template label, image label, y, x).

        At index (y, x), the template's corner lies at (x, y) minus the overhang.
        """
        height, width = self._shifts
        counts = np.empty((self._labels, self._labels, height, width), np.float32)
        product = np.empty(self._canvas, np.float32)
        for label in range(self._labels):
            spectrum = self._spectrum(template == label)
            for image_label, image_spectrum in enumerate(self._spectra):
                cv2.mulSpectrums(image_spectrum, spectrum, 0, product, conjB=True)
                cv2.idft(product, product, cv2.DFT_SCALE)
                counts[label, image_label] = product[:height, :width]
        return counts


def _fast_length(least: int) -> int:
    """Returns a multiple of 32 that is at least `least` and for which the FFT is fast."""
    return 32 * cv2.getOptimalDFTSize(math.ceil(least / 32))
