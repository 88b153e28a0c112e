"""Finds pen on a low-resolution picture, whatever the tissue is stained with.

Colour only proposes a mark, since trichrome, Alcian blue, silver and blood have the colours of inks. A mark is pen if
it also stands out from what surrounds it, and has the shape and the evenness of ink. Ink is a film on the coverslip,
which darkens everything beneath it, whereas light gets through between the cells and fibres of stained tissue.
"""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from raypath.slides.filters.close_ups import CloseUps
from raypath.slides.filters.morphology import channel_range, disc, fill_holes, sample_points

_USUAL_GLASS_LEVEL = 220.0  # The thresholds here suit glass at least this bright.
_MIN_WIDTH_UM = 30
_MAX_HOLE_UM = 50
_MIN_AREA_UM2 = 10_000
_MIN_BLOT_WIDTH_UM = 200
_MAX_RIM_UM = 300
_MAX_RIM_LIGHT = 0.7  # as a share of the light around the mark
# The largest of each colour, which bounds the work on a slide of blue cells.
_MOST_MARKS = 40
_PIXELS_FOR_A_MEDIAN = 2000

_MAX_STROKE_WIDTH_UM = 3000
_MIN_STROKE_LENGTH = 3.5  # in widths
# The mean depth of its pixels over the greatest: 0.5 for a band of one width, and less for ragged tissue.
_MIN_STROKE_REGULARITY = 0.38
_MAX_SAME_INK_DIFFERENCE = 30  # in grey levels

_MIN_DENSITY = 0.9
_MAX_SURROUNDING_DENSITY = 0.5  # as a share of the mark's
_MIN_SURROUNDING_TISSUE = 0.3

_CLOSE_UPS_PER_MARK = 7
# Close-ups that are coarser show no gaps in tissue either.
_COARSEST_TELLING_MPP = 4
# The density of a close-up's lightest spots, as a share of its median. Most tissue has under 0.4.
_MIN_BLOT_EVENNESS = 0.88
_MIN_EVENNESS_ON_GLASS = 0.8
_MIN_EVENNESS_ON_TISSUE = 0.65


@dataclass(frozen=True)
class _Mark:
    """One connected area of an ink's colour. Its arrays cover its window."""

    window: tuple[slice, slice]  # of the picture, with a margin
    pixels: np.ndarray
    inside: np.ndarray
    core: np.ndarray  # the middle, clear of the rim
    colour: np.ndarray  # of the core
    half_width_px: float
    is_stroke: bool

    @property
    def channel(self) -> int:
        """The channel that it absorbs most."""
        return int(self.colour.argmin())

    @property
    def density(self) -> float:
        return float(_density(self.colour.min()))

    @cached_property
    def distances_px(self) -> np.ndarray:
        """How far each pixel is from the mark."""
        return cv2.distanceTransform((~self.inside).view(np.uint8), cv2.DIST_L2, 3)

    @cached_property
    def surroundings(self) -> np.ndarray:
        """A band around it, beyond its rim."""
        gap_px = max(2, self.half_width_px / 2)
        return (self.distances_px > gap_px) & (self.distances_px <= 2 * gap_px)

    @cached_property
    def surrounding_level(self) -> float:
        """The level of its channel around it, which is white if it fills the picture."""
        if not self.surroundings.any():
            return 255
        return _median_colour(self.pixels, self.surroundings)[self.channel]

    @property
    def stands_out(self) -> bool:
        """Whether the mark is much denser than its surroundings, unlike the darker part of a stained area."""
        return bool(_density(self.surrounding_level) <= _MAX_SURROUNDING_DENSITY * self.density)


@dataclass(frozen=True)
class _Picture:
    mpp: float
    tissue: np.ndarray
    close_ups: CloseUps
    gain: float  # by which the picture was brightened, and the close-ups must be too


def find_pen(pixels: np.ndarray, mpp: float, tissue: np.ndarray, glass: np.ndarray, close_ups: CloseUps) -> np.ndarray:
    """Marks blue, green, black and red strokes, and blots on glass.

    `tissue` marks all that is not glass, and `glass` is a picture of the slide with nothing on it.
    """
    # On an underexposed scan, ordinary tissue would be as dark as ink.
    gain = max(1, _USUAL_GLASS_LEVEL / max(cv2.mean(glass)))
    pixels = cv2.convertScaleAbs(pixels, alpha=gain)
    picture = _Picture(mpp, tissue, close_ups, gain)
    pen = np.zeros(pixels.shape[:2], bool)
    inks: list[np.ndarray] = []
    families = _ink_colours(pixels)
    is_ink_coloured = np.logical_or.reduce(families)
    for coloured in families:
        # Strokes come first, since a dot or a broken piece in the ink of one of them needs no shape of its own.
        for mark in sorted(_marks(coloured & ~pen, pixels, mpp), key=lambda mark: not mark.is_stroke):
            if _is_pen(mark, picture, inks, pen):
                pen[mark.window] |= _with_rim(mark, is_ink_coloured[mark.window], mpp)
                if mark.is_stroke:
                    inks.append(mark.colour)
    return pen


def _ink_colours(pixels: np.ndarray) -> list[np.ndarray]:
    """Returns a mask for each family of inks, the darkest first so that pen on a blue stain is a separate mark."""
    red, green, blue = (channel.astype(np.int16) for channel in cv2.split(pixels))
    darkest, brightest = channel_range(pixels)
    is_green = (green - red > 12) & (5 * red < 4 * green)
    is_blue = (blue - red > 40) & (20 * red < 11 * blue) & ((red <= green + 10) | (4 * red < blue))
    is_brown = red - blue > 18
    is_black = ((brightest < 70) | ((brightest < 100) & (brightest - darkest < 35))) & ~is_brown
    is_red = (red - green > 90) & (5 * green < 2 * red) & (20 * blue < 11 * red)
    # Over dark tissue, green and blue inks are black in places.
    is_cold = is_green | is_blue | is_black
    return [is_black | (is_cold & (darkest < 40)), is_cold, is_red]


def _marks(coloured: np.ndarray, pixels: np.ndarray, mpp: float) -> list[_Mark]:
    """The largest areas of a mask that are as wide as a fine pen."""
    solid = cv2.morphologyEx(coloured.view(np.uint8), cv2.MORPH_OPEN, disc(_MIN_WIDTH_UM / mpp))
    if not solid.any():
        return []
    solid = fill_holes(solid > 0, _MAX_HOLE_UM / mpp).view(np.uint8)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(solid)
    marks = []
    for label in 1 + np.argsort(-stats[1:, cv2.CC_STAT_AREA], kind="stable")[:_MOST_MARKS]:
        left, top, width, height, area = stats[label].tolist()
        if area * mpp**2 < _MIN_AREA_UM2:
            break
        margin = 5 + min(width, height, round(_MAX_STROKE_WIDTH_UM / mpp))
        window = np.s_[max(0, top - margin) : top + height + margin, max(0, left - margin) : left + width + margin]
        marks.append(_measure(window, labels[window] == label, pixels, mpp))
    return marks


def _measure(window: tuple[slice, slice], inside: np.ndarray, pixels: np.ndarray, mpp: float) -> _Mark:
    """Measures the width, shape and colour of the area that `inside` marks."""
    # The padding makes the picture's edge an edge of the mark.
    depth_px = cv2.distanceTransform(np.pad(inside, 1).view(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
    depths_px = depth_px[inside]
    half_width_px = float(np.percentile(depths_px, 95))
    is_stroke = (
        2 * half_width_px * mpp <= _MAX_STROKE_WIDTH_UM
        and len(depths_px) >= _MIN_STROKE_LENGTH * (2 * half_width_px) ** 2
        and float(depths_px.mean()) >= _MIN_STROKE_REGULARITY * half_width_px
    )
    core = depth_px >= 0.6 * half_width_px
    return _Mark(window, pixels[window], inside, core, _median_colour(pixels[window], core), half_width_px, is_stroke)


def _is_pen(mark: _Mark, picture: _Picture, inks: list[np.ndarray], pen: np.ndarray) -> bool:
    """Whether a mark is a dense stroke that no light gets through, or is so blank that it holds no tissue.

    `inks` are the colours of the strokes found so far, and `pen` is what they cover.
    """
    width_um = 2 * mark.half_width_px * picture.mpp
    is_known_ink = any(abs(mark.colour - ink).max() <= _MAX_SAME_INK_DIFFERENCE for ink in inks)
    is_drawn = mark.is_stroke or (is_known_ink and width_um <= _MAX_STROKE_WIDTH_UM)
    is_dense = mark.density >= _MIN_DENSITY
    if picture.close_ups.mpp > _COARSEST_TELLING_MPP:
        return is_drawn and is_dense and mark.stands_out
    is_blot = is_dense and (width_um >= _MIN_BLOT_WIDTH_UM or _touches(mark.inside, pen[mark.window]))
    if not (is_drawn or is_blot) or not mark.stands_out:
        return False

    core = np.zeros_like(pen)
    core[mark.window] = mark.core
    close_ups = picture.close_ups.colours(core, sample_points(core, _CLOSE_UPS_PER_MARK))
    seen = [(colours * picture.gain).clip(max=255) for colours in close_ups if len(colours)]
    if not seen:
        return False
    tissue_around = picture.tissue[mark.window][mark.surroundings]
    if is_drawn and is_dense and tissue_around.sum() > _MIN_SURROUNDING_TISSUE * len(tissue_around):
        # Tissue shows through ink in the channels that the ink passes.
        return bool(np.median([_evenness(colours[:, mark.channel]) for colours in seen]) >= _MIN_EVENNESS_ON_TISSUE)
    evenness = [_evenness(colours.mean(axis=1)) for colours in seen]
    if is_drawn:
        return bool(np.median(evenness) >= _MIN_EVENNESS_ON_GLASS)
    # A mark of any other shape could be tissue itself, so nearly all of it must be blank.
    return bool(np.percentile(evenness, 15) >= _MIN_BLOT_EVENNESS)


def _touches(mask: np.ndarray, neighbour: np.ndarray) -> bool:
    return bool(neighbour[cv2.dilate(mask.view(np.uint8), disc(3)) > 0].any())


def _with_rim(mark: _Mark, is_ink_coloured: np.ndarray, mpp: float) -> np.ndarray:
    """Returns a mask of the mark, the paler ink along its sides, and a rim too mixed to have an ink's colour."""
    rim_px = min(1.5 * mark.half_width_px, _MAX_RIM_UM / mpp)
    # On a blue stain, the tissue has an ink's colour too.
    is_denser = mark.pixels[..., mark.channel] < _MAX_RIM_LIGHT * mark.surrounding_level
    is_paler_ink = is_ink_coloured & is_denser & (mark.distances_px <= rim_px)
    return is_paler_ink | (mark.distances_px <= max(1, rim_px / 6))


def _median_colour(pixels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    columns, rows = sample_points(mask, _PIXELS_FOR_A_MEDIAN).T
    return np.median(pixels[rows, columns], axis=0)


def _evenness(levels: np.ndarray) -> float:
    """Returns the density of the lightest spots as a share of the median density. It is near 1 for ink."""
    lightest, median = _density(np.percentile(levels, [98, 50]))
    return float(lightest / median)


def _density(levels: np.ndarray | float) -> np.ndarray:
    """Optical density, in natural logarithms. The offset keeps noise in the darkest levels from counting for much."""
    return np.log(266 / (levels + 10.0))
