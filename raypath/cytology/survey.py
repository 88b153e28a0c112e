"""Measures a whole pair of scans' lighting and alignment, at low resolution, before any cell is cut."""

from dataclasses import dataclass

import cv2
import numpy as np

from raypath.cytology.illumination import Illumination
from raypath.cytology.registration.overlay import overlay
from raypath.cytology.registration.overviews import Overview, rescaled, shrinks_for
from raypath.cytology.registration.rigid import Alignment, align_overviews
from raypath.cytology.views import View, compose, scaling_matrix
from raypath.errors import SourceError
from raypath.slides.coordinates import fit_within
from raypath.slides.scans import Scan

_OVERLAY_PX = 768
_MPP_TOLERANCE = 0.03
_MAX_ENLARGEMENT = 1.5


@dataclass(frozen=True)
class Survey:
    """The fluorescence scan's lighting, and where the brightfield scan lies in it."""

    illumination: Illumination
    alignment: Alignment

    def views(self, brightfield: Scan, fluorescence: Scan, mpp: float) -> tuple[View, View]:
        """Returns the brightfield and the fluorescence scan as seen on the grid of pixel size `mpp`."""
        to_brightfield = scaling_matrix(grid_step(brightfield, mpp))
        to_fluorescence = compose(to_brightfield, self.alignment.matrix)
        return View(brightfield, to_brightfield), View(fluorescence, to_fluorescence, self.illumination)


def survey_pair(brightfield: Scan, fluorescence: Scan) -> tuple[Survey, np.ndarray]:
    """Surveys two scans that have pixel sizes. Also returns an RGB picture of one laid over the other."""
    assert brightfield.mpp and fluorescence.mpp  # noqa: PT018
    scale = brightfield.mpp / fluorescence.mpp
    illumination = Illumination.of(fluorescence)
    shrinks = shrinks_for(brightfield, fluorescence, scale)
    fixed, moving = Overview.of(brightfield, shrinks[0]), Overview.of(fluorescence, shrinks[1], illumination.correct)
    alignment = align_overviews(fixed, moving, scale)
    picture = overlay(fixed.pixels, moving.pixels, rescaled(alignment.matrix, *shrinks))
    size_px = fit_within((picture.shape[1], picture.shape[0]), _OVERLAY_PX)
    return Survey(illumination, alignment), cv2.resize(picture, size_px, interpolation=cv2.INTER_AREA)


def grid_step(brightfield: Scan, mpp: float) -> float:
    """Returns how many brightfield pixels one pixel of a patch spans.

    A step near a whole number is rounded to it, so that pixels are not interpolated.
    """
    assert brightfield.mpp
    step = mpp / brightfield.mpp
    if step * _MAX_ENLARGEMENT < 1:
        raise SourceError(
            f"it was scanned at {brightfield.mpp:.3g} µm/px, too coarse for cells at {mpp:g} µm/px. "
            "Raise the input's mpp, or correct the cohort's brightfield_mpp column."
        )
    return round(step) if abs(round(step) / step - 1) <= _MPP_TOLERANCE else step
