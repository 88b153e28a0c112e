"""A case page's slides: an overview of bounded size, each model's attention over it, and the top tiles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from raypath.errors import SourceError, StorageError
from raypath.explain.findings import Finding, Weighed
from raypath.explain.heatmaps import Scale, overlay_png
from raypath.pages.pictures import address, jpeg_address
from raypath.slides.coordinates import Box, Size, coarsest_level, fit_within
from raypath.slides.opening import Slide
from raypath.slides.options import Tiling
from raypath.slides.overview import read_overview
from raypath.slides.rereading import reopen, reread
from raypath.storage import files
from raypath.storage.bags import StoredBag
from raypath.study.input_choice import input_class

MAX_SLIDES, TOP_TILES = 6, 6
_OVERVIEW_PX, _OVERVIEW_OF_MANY_PX, _MANY_SLIDES = 3072, 2048, 3
_FINEST_MPP, _TILE_PX = 0.5, 256
# A slide without a pyramid would have to be read whole.
_MAX_READ_PIXELS = 500_000_000


@dataclass(frozen=True)
class TopTile:
    """A tile, its attention as a multiple of an even share, and its picture if the slide could be read."""

    box: Box
    times_even: float
    colour: str
    picture: str


@dataclass(frozen=True)
class Panel:
    """One model's attention on one slide, which got `share` of that on all the patient's."""

    model: str
    predicted: str
    overlay: str
    reach: float
    share: float
    tiles: list[TopTile]


@dataclass(frozen=True)
class SlideView:
    """One file, or one scene of it. Without a size there is nothing to draw."""

    name: str
    instances: int
    remark: str = ""
    size_px: Size | None = None
    bounds_px: Box | None = None
    mpp: float | None = None
    picture: str = ""
    panels: list[Panel] = field(default_factory=list)


@dataclass(frozen=True)
class Scene:
    """A part of a bag that has its own coordinates. For most files that is all of it."""

    bag: StoredBag
    number: int
    details: Mapping[str, Any]

    @property
    def name(self) -> str:
        file_name = self.bag.manifest.source.rpartition("/")[2]
        return file_name if self.bag.manifest.scene_count == 1 else f"{file_name}, scene {self.number}"


@dataclass(frozen=True)
class _Pixels:
    overview: str = ""
    tiles: dict[Box, str] = field(default_factory=dict)
    remark: str = ""


def scenes_of(bags: Sequence[StoredBag]) -> list[Scene]:
    """The bags' scenes that have instances."""
    return [
        Scene(bag, number, details)
        for bag in bags
        for number, details in enumerate(bag.manifest.scenes)
        if details["instances"]
    ]


def slide_views(
    name: str, settings: Mapping[str, Any], bags: Sequence[StoredBag], findings: Sequence[Finding]
) -> list[SlideView]:
    """At most `MAX_SLIDES` scenes of an input's slides or feature files, starting with the one most attended to."""
    attending = [(finding, by_bag) for finding in findings if (by_bag := finding.attention.get(name))]
    scales = [Scale.of(np.concatenate([weighed.weights for weighed in by_bag.values()])) for _, by_bag in attending]
    scenes = scenes_of(bags)
    if attending:
        scenes.sort(key=lambda scene: -attending[0][1][scene.bag.key].in_scene(scene.number).weights.sum())
    side_px = _OVERVIEW_PX if len(scenes) < _MANY_SLIDES else _OVERVIEW_OF_MANY_PX
    views = []
    for scene in scenes[:MAX_SLIDES]:
        each = [
            (finding, by_bag[scene.bag.key].in_scene(scene.number), scale)
            for (finding, by_bag), scale in zip(attending, scales, strict=True)
        ]
        views.append(_view(scene, settings, each, side_px))
    return views


def _view(
    scene: Scene, settings: Mapping[str, Any], each: Sequence[tuple[Finding, Weighed, Scale]], side_px: int
) -> SlideView:
    details, named = scene.details, (scene.name, scene.details["instances"])
    placed = [(finding, own.boxes, own.weights, scale) for finding, own, scale in each if own.boxes is not None]
    tops = [np.argsort(-weights, kind="stable")[:TOP_TILES] for _, _, weights, _ in placed]
    if input_class(settings["kind"]).instance == "tile":
        wanted = {tuple(box) for (_, boxes, _, _), top in zip(placed, tops, strict=True) for box in boxes[top].tolist()}
        pixels = _read_pixels(scene, settings, sorted(wanted), side_px)
    elif placed:
        pixels = _Pixels(remark="These features were made elsewhere, so there is no picture under the map.")
    else:
        why = details.get("unplaced", "it holds no tile positions.")
        return SlideView(*named, f"This file has no map, because {why}" if each else "")
    reached = [(boxes[:, :2] + boxes[:, 2:]).max(0, initial=1) for _, boxes, _, _ in placed]
    width_px, height_px = map(int, details.get("size_px") or np.max(reached, axis=0))
    size_px, panels = (width_px, height_px), []
    for (finding, boxes, weights, scale), top in zip(placed, tops, strict=True):
        overlay = address(overlay_png(boxes, weights, size_px, fit_within(size_px, side_px), scale), "png")
        tiles = [
            TopTile(box, weight / scale.even, f"#{colour.tobytes().hex()}", pixels.tiles.get(box, ""))
            for box, weight, colour in zip(
                map(tuple, boxes[top].tolist()), weights[top].tolist(), scale.colours(weights[top]), strict=True
            )
        ]
        panels.append(Panel(finding.name, finding.predicted, overlay, scale.reach, float(weights.sum()), tiles))
    bounds_px = details.get("bounds_px") or (0, 0, *size_px)
    return SlideView(*named, pixels.remark, size_px, bounds_px, details.get("mpp"), pixels.overview, panels)


def _read_pixels(scene: Scene, settings: Mapping[str, Any], boxes: Sequence[Box], side_px: int) -> _Pixels:
    tiling = Tiling(**{key: settings[key] for key in Tiling.model_fields if key in settings})
    try:
        with reopen(scene.bag.manifest, scene.number) as slide:
            tiles = {box: _tile(slide, tiling, box) for box in boxes}
            levels = slide.backend.levels
            if np.prod(levels[coarsest_level(levels, max(slide.size_px) / side_px)].size_px) > _MAX_READ_PIXELS:
                return _Pixels(_thumbnail(scene), tiles)
            return _Pixels(jpeg_address(read_overview(slide, side_px, _FINEST_MPP).pixels, side_px), tiles)
    except StorageError:
        raise
    except (SourceError, OSError) as error:
        return _Pixels(_thumbnail(scene), remark=f"No tiles can be shown from {scene.bag.manifest.source}: {error}")


def _tile(slide: Slide, tiling: Tiling, box: Box) -> str:
    pixels = reread(slide, tiling, np.array([box]))
    return jpeg_address(pixels[0], _TILE_PX) if pixels else ""


def _thumbnail(scene: Scene) -> str:
    """The picture that was stored when the slide was prepared."""
    try:
        return address(files.read_bytes(f"{scene.bag.folder.rsplit('/', 2)[0]}/{scene.details['thumbnail']}"), "jpeg")
    except StorageError:
        raise
    except OSError:
        return ""
