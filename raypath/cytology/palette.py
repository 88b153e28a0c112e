"""Quantises pixels to a few labels, on which mutual information is computed."""

from dataclasses import dataclass

import cv2
import numpy as np

LABELS = 8
_PIXELS_IN_CACHE = 16384
_KMEANS_CRITERIA = (cv2.TERM_CRITERIA_MAX_ITER, 20, 0)


@dataclass(frozen=True)
class Palette:
    """The centres of a k-means clustering of pixel vectors (LABELS, channels)."""

    centres: np.ndarray

    @classmethod
    def fit(cls, pixels: np.ndarray, samples: int = 8192, seed: int = 0) -> "Palette":
        """Clusters a sample of pixels (..., channels)."""
        vectors = pixels.reshape(-1, 1, pixels.shape[-1])
        sample = vectors[np.random.default_rng(seed).integers(len(vectors), size=samples)].astype(np.float32)
        cv2.setRNGSeed(seed + 1)
        return cls(cv2.kmeans(sample, LABELS, np.empty(0), _KMEANS_CRITERIA, 1, cv2.KMEANS_PP_CENTERS)[2])

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Returns the index of the nearest centre to each 8-bit pixel (..., channels), as uint8 (...)."""
        vectors = pixels.reshape(-1, pixels.shape[-1])
        # Nearness is computed in whole numbers, which float32 holds exactly, with the label in its lowest bits. A
        # maximum then replaces an argmax, which along so short an axis takes several times as long.
        centres = np.rint(self.centres)
        offsets = LABELS * ((centres**2).sum(1) // 2) - np.arange(LABELS)
        weights = np.column_stack([LABELS * centres, -offsets]).astype(np.float32)
        labels = np.empty(len(vectors), np.uint8)
        by_channel = np.ones((weights.shape[1], _PIXELS_IN_CACHE), np.float32)
        for first in range(0, len(vectors), _PIXELS_IN_CACHE):
            chunk = vectors[first : first + _PIXELS_IN_CACHE]
            by_channel[:-1, : len(chunk)] = chunk.T
            labels[first : first + len(chunk)] = (weights @ by_channel).max(0)[: len(chunk)].astype(np.int32) & (
                LABELS - 1
            )
        return labels.reshape(pixels.shape[:-1])
