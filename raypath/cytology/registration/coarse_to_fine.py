"""Finding the smaller of two images in the larger.

A search over all angles proposes poses at low resolution, and the best are followed to higher ones. If none proves
right, the search starts again at a higher resolution, where detail shows that was averaged away before.
"""

from collections.abc import Iterator
from functools import cache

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


def side_px(image: np.ndarray) -> float:
    """The side of a square with the image's area."""
    return float(np.sqrt(image.shape[0] * image.shape[1]))


def attempts(small: np.ndarray, large: np.ndarray, scale: float) -> Iterator[tuple[np.ndarray, float, float]]:
    """A pose, its mutual information and its confidence from each start, the cheapest first.

    There are none if `small` is too small, on its own or beside `large`.
    """
    ratio = side_px(large) / scale / side_px(small)
    finest_px = min(_MAX_ENLARGEMENT * side_px(small) * min(1, scale), _MAX_MATCHED_PX / ratio)
    sides = [side for side in _SIDES_PX if side <= finest_px]
    narrowest = min(*small.shape[:2], min(large.shape[:2]) / scale) / side_px(small)
    if len(sides) < 2 or narrowest < _MIN_BREADTH:
        return
    shrink = side_px(small) / sides[-1]
    levels = {sides[-1]: (Level.of(small, shrink), Level.of(large, shrink * scale))}
    for side in sides[-2::-1]:
        levels[side] = levels[2 * side][0].halved(), levels[2 * side][1].halved()

    whole = cache(lambda side: Match(*levels[side]))
    for start, window_px in _STARTS_PX.items():
        if start >= sides[-1] or start * ratio > _MAX_SEARCHED_PX:
            return
        poses = search(*levels[start], window_px, _SURVIVORS[0])
        widths = [width for width in (window_px, 2 * window_px, 4 * window_px) if width < start]
        stages = [Match(*levels[start], width, by_tones=True) for width in (*widths, None)]
        stages += [whole(side) for side in sides if side > start]
        for stage, survivors in zip(stages, _SURVIVORS + (1,) * len(stages), strict=False):
            poses = sorted((stage.climb(pose, (1, 0.5)) for pose in poses[:survivors]), key=stage.sharpness)[::-1]
        pose = stages[-1].climb(poses[0], (0.25, 0.125))
        # Drift blurs the finest resolution, and small cells vanish at the coarsest.
        yield pose, stages[-1].information(pose), max(whole(side).confidence(pose) for side in sides[-3:])
