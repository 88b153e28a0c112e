"""Finding the smaller of two images in the larger, by the detail that they share.

A search over all angles proposes poses at low resolution, and the best are followed to higher ones. If none proves
right, the search starts again at a higher resolution, where detail shows that was averaged away before.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from raypath.cytology.registration.levels import Level
from raypath.cytology.registration.matching import Match
from raypath.cytology.registration.search import search

# A resolution is named by the side, in pixels, that the smaller image has there.
_SIDES_PX = (64, 128, 256, 512, 1024)
# Where searches start, and the width of the window that they look for. A narrow window needs few angles and
# hardly feels an error of scale.
_STARTS_PX = {64: 72, 128: 128, 256: 64, 512: 64}
_MAX_SEARCHED_PX = 1100  # these two bound the larger image's side
_MAX_MATCHED_PX = 3000
_MAX_ENLARGEMENT = 1.5
_MIN_BREADTH = 0.1  # of either image, as a share of that side
_SURVIVORS = (12, 6, 2)  # poses that enter the first stages; then one
_STEPS_PX, _LAST_STEPS_PX = (1, 0.5), (0.25, 0.125)


def side_px(image: np.ndarray) -> float:
    """The side of a square with the image's area."""
    return float(np.sqrt(image.shape[0] * image.shape[1]))


@dataclass(frozen=True)
class Start:
    """The poses that one search proposes, and the stages through which to follow them."""

    poses: list[np.ndarray]
    stages: list[Match]

    def follow(self, *, keep_scale: bool = False) -> np.ndarray:
        """The pose that ends best."""
        poses = self.poses
        for stage, survivors in zip(self.stages, _SURVIVORS + (1,) * len(self.stages), strict=False):
            climbed = (stage.climb(pose, _STEPS_PX, keep_scale=keep_scale) for pose in poses[:survivors])
            poses = sorted(climbed, key=stage.sharpness)[::-1]
        return self.stages[-1].climb(poses[0], _LAST_STEPS_PX, keep_scale=keep_scale)


class Pyramid:
    """Two images at the resolutions in `sides`. There are none if `small` is too small, alone or beside `large`."""

    def __init__(self, small: np.ndarray, large: np.ndarray, scale: float) -> None:
        self._ratio = side_px(large) / scale / side_px(small)
        finest_px = min(_MAX_ENLARGEMENT * side_px(small) * min(1, scale), _MAX_MATCHED_PX / self._ratio)
        self.sides = [side for side in _SIDES_PX if side <= finest_px]
        self.levels: dict[int, tuple[Level, Level]] = {}
        self._matches: dict[int, Match] = {}
        narrowest = min(*small.shape[:2], min(large.shape[:2]) / scale) / side_px(small)
        if len(self.sides) < 2 or narrowest < _MIN_BREADTH:
            self.sides = []
            return
        shrink = side_px(small) / self.sides[-1]
        self.levels[self.sides[-1]] = Level.of(small, shrink), Level.of(large, shrink * scale)
        for side in self.sides[-2::-1]:
            self.levels[side] = self.levels[2 * side][0].halved(), self.levels[2 * side][1].halved()

    def match(self, side: int) -> Match:
        """The whole images at one resolution."""
        if side not in self._matches:
            self._matches[side] = Match(*self.levels[side])
        return self._matches[side]

    def starts(self) -> Iterator[Start]:
        """One search after another, the cheapest first."""
        for side in self.sides[:-1]:
            if side * self._ratio > _MAX_SEARCHED_PX:
                return
            window_px = _STARTS_PX[side]
            widths = [width for width in (window_px, 2 * window_px, 4 * window_px) if width < side]
            stages = [Match(*self.levels[side], width, by_tones=True) for width in (*widths, None)]
            stages += [self.match(finer) for finer in self.sides if finer > side]
            yield Start(search(*self.levels[side], window_px, _SURVIVORS[0]), stages)

    def information(self, pose: np.ndarray) -> float:
        """Mutual information at the finest resolution, in bits a pixel."""
        return self.match(self.sides[-1]).information(pose)

    def confidence(self, pose: np.ndarray, *, paired: bool = False) -> tuple[float, int]:
        """The best confidence at the finer resolutions, and which of them gives it."""
        # Drift blurs the finest resolution, and small cells vanish at the coarsest.
        return max((self.match(side).confidence(pose, paired=paired), side) for side in self.sides[-3:])

    def refined(self, pose: np.ndarray, side: int, scale: float | None = None) -> np.ndarray:
        """The best pose near this one, from the resolution `side` up. It has the scale, if one is given."""
        if scale is not None:
            pose = self.match(side).with_scale(pose, scale)
        stages = [self.match(finer) for finer in self.sides if finer >= side]
        return Start([pose], stages).follow(keep_scale=scale is not None)

    def preference(self, pose: np.ndarray, other: np.ndarray) -> float:
        """How consistently tiles match better at `pose` than at `other`, in the units of a confidence."""
        return self.match(self.sides[-1]).preference(pose, other)
