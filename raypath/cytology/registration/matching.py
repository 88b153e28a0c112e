"""Scores and improves a pose at one resolution, on a bounded sample of points."""

import math
from itertools import product

import cv2
import numpy as np

from raypath.cytology.palette import LABELS
from raypath.cytology.registration.geometry import shift, turn
from raypath.cytology.registration.information import shared_bits
from raypath.cytology.registration.levels import Level

_POINTS_ACROSS = 512
_MAX_MOVES = 8
_TILES_ACROSS = 16
_MIN_TILE_PX = 24
# Decoys are wrong poses to compare with: the pose shifted this far in every direction.
_DECOY_PX = 6
_DECOYS = [
    (x, y) for x, y in product(range(-_DECOY_PX, _DECOY_PX + 1), repeat=2) if round(math.hypot(x, y)) == _DECOY_PX
]
_OPPOSITES = [_DECOYS.index((-x, -y)) for x, y in _DECOYS]
_NUDGES = ((2, 0), (-2, 0), (0, 2), (0, -2))
# A tile counts for the pose only if the pose's evidence exceeds the best decoy's by this factor.
_DECOY_HANDICAP = 1.25
_PAIRED_HANDICAP = 1.35
_PRIOR_COUNT = 10
_OUTSIDE = LABELS  # the label of a point that falls outside the image


class PoseScorer:
    """Scores poses by comparing the labels at points of `small` with the labels where a pose puts them in `large`.

    The points cover the image, or a square `window_px` wide around its specimen. With `by_tones` they are compared by
    local detail alone. Tones hold less information than a palette's labels, but shading and outlines hardly affect
    them.
    """

    def __init__(self, small: Level, large: Level, window_px: int | None = None, *, by_tones: bool = False) -> None:
        box = np.array([(0, 0), small.size_px - 1])
        if window_px:
            box = np.clip(small.centre_of_detail + np.array([[-0.5], [0.5]]) * window_px, *box)
        corner = box[0]
        extent = box[1] - corner
        self._tile_px = np.sqrt(extent.prod()) / _TILES_ACROSS
        self._radius_px = np.hypot(*extent) / 3
        self._to_centre = shift(-box.mean(0)) @ small.from_original
        self._from_small = np.linalg.inv(small.from_original)
        self._to_large = large.from_original
        # Points off the pixel grid make the score change smoothly with fractions of a pixel.
        across = min(_POINTS_ACROSS, round(np.sqrt(extent.prod())))
        grid = np.dstack(np.meshgrid(np.arange(across), np.arange(across)))
        shares = (grid + np.random.default_rng(0).random(grid.shape)) / across
        self._points = (corner + shares * extent).astype(np.float32)
        self._tiles = (shares * _TILES_ACROSS).astype(int) @ [1, _TILES_ACROSS]
        self._small_labels = _labels_at(small.tones if by_tones else small.labels, self._points)
        self._large_labels = large.tones if by_tones else large.labels

    def _large_labels_at(self, pose: np.ndarray, offset_px: tuple[int, ...] = (0, 0)) -> np.ndarray:
        """Returns the large image's labels where the pose, shifted by `offset_px`, puts the points."""
        matrix = shift(offset_px) @ self._to_large @ pose @ self._from_small
        return _labels_at(self._large_labels, cv2.transform(self._points, matrix[:2]))

    def _counts(self, pose: np.ndarray, offset_px: tuple[int, ...] = (0, 0)) -> np.ndarray:
        """Returns the joint histogram of the two images' labels, over the points that fall inside both."""
        pairs = [self._small_labels, self._large_labels_at(pose, offset_px)]
        return cv2.calcHist(pairs, [0, 1], None, [LABELS] * 2, [0, LABELS] * 2).astype(float)

    def _about_centre(self, move: np.ndarray) -> np.ndarray:
        """Converts a move about the points' centre, in this level's pixels, to a map of the original small image."""
        return np.linalg.inv(self._to_centre) @ move @ self._to_centre

    def with_scale(self, pose: np.ndarray, scale: float) -> np.ndarray:
        """Returns the pose zoomed to `scale`, about the middle of the points."""
        return pose @ self._about_centre(turn(0, scale / np.hypot(*pose[:2, 0])))

    def sharpness(self, pose: np.ndarray) -> float:
        """Returns the shared bits that a small shift loses. The bits that remain come from outline and shading."""
        shifted = [shared_bits(self._counts(pose, offset)) for offset in _NUDGES]
        return float(shared_bits(self._counts(pose)) - np.mean(shifted))

    def information(self, pose: np.ndarray) -> float:
        """Returns the mutual information where the images overlap, in bits per point."""
        counts = self._counts(pose)
        return float(shared_bits(counts) / max(counts.sum(), 1))

    def climb(self, pose: np.ndarray, steps_px: tuple[float, ...], *, keep_scale: bool = False) -> np.ndarray:
        """Hill-climbs to the nearest peak of mutual information over shift, angle and, unless `keep_scale`, scale."""
        best = self.information(pose)
        for step in steps_px:
            arc = step / self._radius_px
            moves = [shift((step, 0)), shift((0, step)), turn(arc)]
            if not keep_scale:
                moves.append(turn(0, 1 + arc))
            moves = [self._about_centre(move) for move in moves]
            moves += [np.linalg.inv(move) for move in moves]
            for _ in range(_MAX_MOVES):
                before = best
                for move in moves:
                    moved = pose @ move
                    score = self.information(moved)
                    if score > best:
                        best, pose = score, moved
                if best == before:
                    break
        return pose

    def preference(self, pose: np.ndarray, rival: np.ndarray) -> float:
        """Returns how consistently tiles match better at `pose` than at `rival`."""
        large_labels = np.stack([self._large_labels_at(pose), self._large_labels_at(rival)])
        inside = (large_labels != _OUTSIDE).all(0)
        counts = self._counts(pose) + self._counts(rival) + _PRIOR_COUNT
        evidence = np.log2(counts * counts.sum() / np.outer(counts.sum(1), counts.sum(0)))
        bits = evidence[self._small_labels[inside], large_labels[:, inside]]
        return consistency(np.bincount(self._tiles[inside], bits[0] - bits[1]))

    def confidence(self, pose: np.ndarray, *, paired: bool = False) -> float:
        """Returns how consistently tiles match better at this pose than a few pixels away, in any direction.

        A shared outline gains nothing, since it matches as well when slid along itself. The result is at most the
        square root of the number of tiles that agree, so neither a speck nor a few lucky cells can make it high.

        With `paired`, opposite directions are averaged. That lessens the chance that one of them beats the pose in a
        tile with few pixels of signal, and an outline still matches as well both ways along itself.
        """
        large_labels = np.stack([self._large_labels_at(pose, offset) for offset in [(0, 0), *_DECOYS]])
        inside = (large_labels != _OUTSIDE).all(0)
        pairs = self._small_labels[inside] * LABELS + large_labels[:, inside]
        counts = np.array([np.bincount(codes, minlength=LABELS**2) for codes in pairs]) + _PRIOR_COUNT
        # A pair of labels' evidence is the log ratio of its count at the pose to its mean count at the decoys.
        evidence = np.log2(counts[0] / counts[1:].mean(0))
        tiles = self._tiles[inside]
        bits = np.array([np.bincount(tiles, evidence.take(codes), _TILES_ACROSS**2) for codes in pairs], float)
        # Large tiles (2×2 small tiles) detect a faint match, and small tiles a specimen that fills little of the image.
        large_tile_bits = bits.reshape(-1, _TILES_ACROSS // 2, 2, _TILES_ACROSS // 2, 2).sum((2, 4))
        tilings = [large_tile_bits.reshape(len(bits), -1)]
        if self._tile_px >= _MIN_TILE_PX:
            tilings.append(bits)
        return max(_lead_over_decoys(tiling, paired=paired) for tiling in tilings)


def _lead_over_decoys(bits: np.ndarray, *, paired: bool) -> float:
    """Returns how consistently the pose beats the best decoy in each tile.

    `bits` is the evidence, with a column for each tile. The first row is for the pose, and the rest for its decoys.
    """
    bits = bits - bits[1:].mean(0)
    decoys = bits[1:]
    if paired:
        return consistency(bits[0] - _PAIRED_HANDICAP * (decoys + decoys[_OPPOSITES]).max(0) / 2)
    return consistency(bits[0] - _DECOY_HANDICAP * decoys.max(0))


def consistency(margins: np.ndarray) -> float:
    """Returns the sum of tiles' margins over their norm: at most the square root of the number of positive margins."""
    return float(margins.sum() / max(np.linalg.norm(margins), 1))


def _labels_at(labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Returns the label nearest to each point, or `_OUTSIDE`."""
    return cv2.remap(labels, points, None, cv2.INTER_NEAREST, borderValue=(_OUTSIDE,))
