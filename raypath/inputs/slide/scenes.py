"""Runs a step on each scene of a slide, and checks that the cohort's mask and pixel size can hold for all scenes."""

import math
from collections.abc import Callable
from typing import TypeVar

from raypath.errors import SourceError
from raypath.inputs.base import Source
from raypath.slides.opening import Slide, open_slide
from raypath.study.input_settings import SlideInput

_SAME_MPP_TOLERANCE = 0.01
_Result = TypeVar("_Result")


def map_scenes(
    step: Callable[[Slide], _Result], source: Source, settings: SlideInput, *, headers_only: bool = False
) -> list[_Result]:
    """Returns the result of `step` for each scene that the settings ask for, in order.

    Raises:
        SourceError: One scene cannot be used. That fails the slide, since its bag would lack tissue.
    """
    # The first scene stays open, so that a local copy of a file on S3 is kept until the last scene is done.
    with open_slide(source.uri, mpp=source.mpp, headers_only=headers_only) as first:
        if first.scene_count == 1 or settings.scenes == "first":
            return [step(first)]
        if source.mask:
            raise SourceError(
                f"it has {first.scene_count} scenes, each with its own coordinates, and its mask {source.mask} does "
                "not say which it was drawn on. Empty that cell of the cohort to have tissue found in all, save each "
                "scene as a slide with its own mask, or set scenes: first."
            )
        results = []
        for scene in range(first.scene_count):
            try:
                with open_slide(source.uri, mpp=source.mpp, headers_only=headers_only, scene=scene) as slide:
                    _require_one_stated_mpp(first, slide)
                    results.append(step(slide))
            except SourceError as error:
                raise SourceError(f"scene {scene} of its {first.scene_count} cannot be tiled: {error}") from error
        return results


def _require_one_stated_mpp(first: Slide, later: Slide) -> None:
    """Raises SourceError if the cohort gives one pixel size to two scenes that were scanned at different sizes."""
    if first.mpp_source != "cohort" or not (first.backend.mpp_xy and later.backend.mpp_xy):
        return
    first_mpp, later_mpp = first.backend.mpp_xy[0], later.backend.mpp_xy[0]
    if not math.isclose(first_mpp, later_mpp, rel_tol=_SAME_MPP_TOLERANCE):
        raise SourceError(
            f"its header gives it {later_mpp:.4g} µm/px and scene 0 {first_mpp:.4g}, but the cohort gives both "
            f"{first.mpp:g}. Empty that cell of the cohort, or save each scene as a slide with its own mpp."
        )
