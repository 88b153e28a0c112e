"""Finds the smaller of two images in the larger, by the fine detail that they share.

A search over all angles proposes poses at low resolution, and the best are refined at higher resolutions. If no
pose is confident, the search starts again at a higher resolution, which shows detail that was averaged away before.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raypath.cytology.registration.levels import Level
from raypath.cytology.registration.matching import PoseScorer
from raypath.cytology.registration.search import search

# A resolution is named by the side, in pixels, that the smaller image has there.
_SIDES_PX = (64, 128, 256, 512, 1024)
# For each resolution that can be searched, the width of the window of the smaller image that is looked for.
# A narrow window needs few angles and is hardly affected by an error of scale.
_SEARCH_WINDOWS_PX = {64: 72, 128: 128, 256: 64, 512: 64}
# Limits on the larger image's side, when searching and when refining.
_MAX_SEARCHED_PX = 1100
_MAX_MATCHED_PX = 3000
_MAX_ENLARGEMENT = 1.5
_MIN_BREADTH = 0.1  # the shortest edge of either image, as a share of the smaller image's side
_SURVIVORS = (12, 6, 2)  # how many poses enter each of the first stages; later stages take one
_STEPS_PX = (1, 0.5)
_LAST_STEPS_PX = (0.25, 0.125)


def image_side_px(image: np.ndarray) -> float:
    """Returns the side of a square with the image's area."""
    return float(np.sqrt(image.shape[0] * image.shape[1]))


@dataclass(frozen=True)
class Candidates:
    """The poses that one search proposes, best first, and the stages that refine them, from coarse to fine."""

    poses: list[np.ndarray]
    stages: list[PoseScorer]

    def refine(self, *, keep_scale: bool = False) -> np.ndarray:
        """Improves the poses stage by stage, keeping fewer each time, and returns the best."""
        poses = self.poses
        for index, stage in enumerate(self.stages):
            survivors = _SURVIVORS[index] if index < len(_SURVIVORS) else 1
            climbed = (stage.climb(pose, _STEPS_PX, keep_scale=keep_scale) for pose in poses[:survivors])
            poses = sorted(climbed, key=stage.sharpness)[::-1]
        return self.stages[-1].climb(poses[0], _LAST_STEPS_PX, keep_scale=keep_scale)


class Pyramid:
    """Two images at each of the resolutions in `sides`.

    `sides` is empty if `small` is too small, in pixels or compared with `large`, or if either image is too narrow.
    """

    def __init__(self, small: np.ndarray, large: np.ndarray, scale: float) -> None:
        self._side_ratio = image_side_px(large) / scale / image_side_px(small)
        finest_px = min(_MAX_ENLARGEMENT * image_side_px(small) * min(1, scale), _MAX_MATCHED_PX / self._side_ratio)
        self.sides = [side for side in _SIDES_PX if side <= finest_px]
        self.levels: dict[int, tuple[Level, Level]] = {}
        self._scorers: dict[int, PoseScorer] = {}
        narrowest = min(*small.shape[:2], min(large.shape[:2]) / scale) / image_side_px(small)
        if len(self.sides) < 2 or narrowest < _MIN_BREADTH:
            self.sides = []
            return
        shrink = image_side_px(small) / self.sides[-1]
        self.levels[self.sides[-1]] = Level.of(small, shrink), Level.of(large, shrink * scale)
        for side in reversed(self.sides[:-1]):
            finer_small, finer_large = self.levels[2 * side]
            self.levels[side] = finer_small.halved(), finer_large.halved()

    def scorer(self, side: int) -> PoseScorer:
        """Returns the scorer that compares the whole images at one resolution."""
        if side not in self._scorers:
            self._scorers[side] = PoseScorer(*self.levels[side])
        return self._scorers[side]

    def searches(self) -> Iterator[Candidates]:
        """Searches one resolution after another, the cheapest first, and yields the candidates from each."""
        for side in self.sides[:-1]:
            if side * self._side_ratio > _MAX_SEARCHED_PX:
                return
            window_px = _SEARCH_WINDOWS_PX[side]
            widths = [width for width in (window_px, 2 * window_px, 4 * window_px) if width < side]
            stages = [PoseScorer(*self.levels[side], width, by_tones=True) for width in (*widths, None)]
            stages += [self.scorer(finer) for finer in self.sides if finer > side]
            yield Candidates(search(*self.levels[side], window_px, _SURVIVORS[0]), stages)

    def information(self, pose: np.ndarray) -> float:
        """Returns the mutual information at the finest resolution, in bits per pixel."""
        return self.scorer(self.sides[-1]).information(pose)

    def confidence(self, pose: np.ndarray, *, paired: bool = False) -> tuple[float, int]:
        """Returns the highest confidence at the three finest resolutions, and the resolution that gives it."""
        # Drift blurs the finest resolution, and small cells vanish at the coarsest.
        return max((self.scorer(side).confidence(pose, paired=paired), side) for side in self.sides[-3:])

    def refined(self, pose: np.ndarray, side: int, scale: float | None = None) -> np.ndarray:
        """Returns the best pose near `pose`, refined from the resolution `side` up. A given `scale` is held fixed."""
        if scale is not None:
            pose = self.scorer(side).with_scale(pose, scale)
        stages = [self.scorer(finer) for finer in self.sides if finer >= side]
        return Candidates([pose], stages).refine(keep_scale=scale is not None)

    def preference(self, pose: np.ndarray, rival: np.ndarray) -> float:
        """Returns how consistently tiles match better at `pose` than at `rival`, in the units of a confidence."""
        return self.scorer(self.sides[-1]).preference(pose, rival)
