"""Pixels to a few labels, which is all that mutual information needs of them."""

from dataclasses import dataclass

import cv2
import numpy as np

LABELS = 8
_SAMPLED_PIXELS = 8192
_UNTIL = (cv2.TERM_CRITERIA_MAX_ITER, 20, 0)


@dataclass(frozen=True)
class Palette:
    """The centres of a k-means clustering of pixel vectors (LABELS, channels)."""

    centres: np.ndarray

    @classmethod
    def fit(cls, pixels: np.ndarray, seed: int = 0) -> "Palette":
        """Clusters a sample of pixels (..., channels)."""
        vectors = pixels.reshape(-1, 1, pixels.shape[-1])
        sample = vectors[np.random.default_rng(seed).integers(len(vectors), size=_SAMPLED_PIXELS)].astype(np.float32)
        cv2.setRNGSeed(seed + 1)
        return cls(cv2.kmeans(sample, LABELS, np.empty(0), _UNTIL, 1, cv2.KMEANS_PP_CENTERS)[2])

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """The nearest centre to each pixel (..., channels), as uint8 (...)."""
        vectors = pixels.reshape(-1, pixels.shape[-1]).astype(np.float32)
        nearness = self.centres @ vectors.T
        nearness -= (self.centres**2).sum(1, keepdims=True) / 2
        # Whole rows at a time, since argmax along so short an axis takes several times as long.
        labels, best = np.zeros(len(vectors), np.uint8), nearness[0]
        for label in range(1, LABELS):
            np.maximum(labels, (nearness[label] > best) * np.uint8(label), out=labels)
            np.maximum(best, nearness[label], out=best)
        return labels.reshape(pixels.shape[:-1])
