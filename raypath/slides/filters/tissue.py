"""Tells tissue of any stain from glass of any tint, on a low-resolution picture.

Glass is recognised by being blank, not by its colour, and tissue is whatever absorbs more light than the glass beside
it. The thresholds are fixed. A threshold fitted to the histogram, such as Otsu's, would follow the darkest stain and
lose the pale tissue beside it.
"""

import cv2
import numpy as np

from raypath.slides.filters.close_ups import CloseUps
from raypath.slides.filters.morphology import channel_range, disc, sample_points

# In grey levels, of 255.
_WHITE = 254
_BLACK = 2
_MIN_GLASS_BRIGHTNESS = 120
_MAX_GLASS_STEP = 6
_MAX_GLASS_DEVIATION = 2.5
_GLASS_TOLERANCE = 4
_MIN_TISSUE_TINT = 5
_MIN_TISSUE_DARKENING = 20
_MIN_TEXTURED_DARKENING = 5
_MIN_TEXTURE_STEP = 4

# Glass passes at least this share as much of its weakest channel as of its strongest. Pale ink passes less.
_MIN_GLASS_BALANCE = 0.7
_MIN_FILLER_WIDTH_PX = 5
_GLASS_CLOSE_UPS = 12
_MIN_CLOSE_UP_PIXELS = 16
_FITTED_PIXELS = 4000
_FITTING_ROUNDS = 12
_TEXTURE_WINDOW_PX = 7
# More than a single edge covers.
_MIN_TEXTURED_SHARE = 0.6


def find_black_filler(pixels: np.ndarray) -> np.ndarray:
    """Marks the areas of pure black that reach the picture's edge. Converters write them where nothing was scanned."""
    _, brightest = channel_range(pixels)
    is_black = brightest <= _BLACK
    if not is_black.any():
        return is_black
    wide_black = cv2.morphologyEx(is_black.view(np.uint8), cv2.MORPH_OPEN, disc(_MIN_FILLER_WIDTH_PX))
    _, areas = cv2.connectedComponents(wide_black)
    at_edge = np.concatenate([areas[0], areas[-1], areas[:, 0], areas[:, -1]])
    return np.isin(areas, at_edge[at_edge > 0])


def find_tissue(pixels: np.ndarray, scanned: np.ndarray, glass: np.ndarray) -> np.ndarray:
    """Marks what is tinted, clearly darker than the glass, or slightly darker and textured. That includes pen."""
    steps = _grey_steps(pixels)
    least, most = channel_range(cv2.subtract(glass, pixels))
    textured_share = cv2.blur((steps >= _MIN_TEXTURE_STEP).astype(np.float32), (_TEXTURE_WINDOW_PX,) * 2)
    is_faint_tissue = (most >= _MIN_TEXTURED_DARKENING) & (textured_share >= _MIN_TEXTURED_SHARE)
    is_tinted = most - least >= _MIN_TISSUE_TINT
    return (is_tinted | is_faint_tissue | (most >= _MIN_TISSUE_DARKENING)) & scanned


def estimate_glass(pixels: np.ndarray, scanned: np.ndarray, close_ups: CloseUps) -> np.ndarray:
    """Returns a picture of the slide as it would be with nothing on it. It is white if no other glass is in view."""
    is_flat = scanned & (_grey_steps(pixels) <= _MAX_GLASS_STEP)
    darkest, brightest = channel_range(pixels)
    is_pale = (darkest >= _MIN_GLASS_BRIGHTNESS) & (darkest >= np.float32(_MIN_GLASS_BALANCE) * brightest)
    # Pure white may be a scanner's filler, which is brighter than its glass.
    may_be_glass = is_flat & is_pale & (darkest < _WHITE)
    points = sample_points(may_be_glass, _FITTED_PIXELS)
    colours = pixels[points[:, 1], points[:, 0]]

    # Pale, even tissue is as flat as glass in the overview, but shows its cells close up.
    by_brightness = np.argsort(colours.sum(axis=1), kind="stable")
    ranks = np.linspace(0, len(points) - 1, min(len(points), _GLASS_CLOSE_UPS))
    examined = by_brightness[ranks.astype(int)]
    blank = examined[[_is_blank(seen) for seen in close_ups.colours(may_be_glass, points[examined])]]
    if not len(blank):
        return np.full_like(pixels, 255)
    # The fit starts from a bright blank spot, since shadows and blurred tissue are blank too.
    return _fit_lighting(points, colours, colours[blank[len(blank) * 3 // 4]], pixels.shape[1], len(pixels))


def _grey_steps(pixels: np.ndarray) -> np.ndarray:
    """Returns the range of grey levels among each pixel and its eight neighbours."""
    grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    return cv2.morphologyEx(grey, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def _is_blank(colours: np.ndarray) -> bool:
    return len(colours) >= _MIN_CLOSE_UP_PIXELS and colours.mean(axis=1).std() <= _MAX_GLASS_DEVIATION


def _fit_lighting(points: np.ndarray, colours: np.ndarray, start: np.ndarray, width: int, height: int) -> np.ndarray:
    """Grows a quadratic surface from the points of the colour `start`, taking in those that lie close to it.

    It can follow a gradient or dark corners, but not the outline of a piece of tissue.
    """
    terms = _quadratic_terms((points + 0.5) / (width, height))
    offsets = colours.astype(float) - start
    weights = np.zeros((terms.shape[1], 3))
    is_glass = np.abs(offsets).max(axis=1) <= _GLASS_TOLERANCE
    for _ in range(_FITTING_ROUNDS):
        # The small penalty keeps the surface level where the glass says nothing of its slope.
        penalty = 1e-5 * is_glass.sum() * np.eye(len(weights))
        weights = np.linalg.solve(terms[is_glass].T @ terms[is_glass] + penalty, terms[is_glass].T @ offsets[is_glass])
        is_glass |= np.abs(offsets - terms @ weights).max(axis=1) <= _GLASS_TOLERANCE

    centres = (np.arange(64) + 0.5) / 64
    surface = start + _quadratic_terms(np.stack(np.meshgrid(centres, centres), axis=-1)) @ weights
    # Far from any glass the surface is a guess, so it stays within the colours that were seen.
    surface = surface.clip(colours[is_glass].min(axis=0), colours[is_glass].max(axis=0))
    return cv2.resize(np.rint(surface).astype(np.uint8), (width, height), interpolation=cv2.INTER_LINEAR)


def _quadratic_terms(positions: np.ndarray) -> np.ndarray:
    x, y = np.moveaxis(positions - 0.5, -1, 0)
    return np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], axis=-1)
